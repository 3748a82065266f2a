SECRET_KEY = "for the tests only"
INSTALLED_APPS = ["jobs.contrib.django", "site_app"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.sqlite3"}}
TASKS = {"default": {"BACKEND": "jobs.contrib.django.backend.JobsBackend"}}
