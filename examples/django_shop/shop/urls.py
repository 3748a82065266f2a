from django.contrib import admin
from django.urls import path

from jobs.dashboard import django_urls

from . import views

urlpatterns = [
    path("", views.index),
    path("orders", views.place_order),
    path("orders/<int:pk>", views.show_order),
    path("subscriptions", views.subscribe),
    path("transfers", views.transfer),
    path("wallets", views.wallets),
    path("admin/", admin.site.urls),
    path("jobs/", django_urls()),
]
