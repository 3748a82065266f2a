web: cd examples/django_shop && exec gunicorn config.wsgi --threads 4 --bind "${WEB_BIND:-[::]:$PORT}"
worker: cd examples/django_shop && exec python manage.py jobs worker --processes 1 --threads 8 --grace 25s
relay: cd examples/django_shop && exec python manage.py jobs relay
autoscaler: cd examples/django_shop && exec python manage.py jobs autoscale --target ${AUTOSCALE_TARGET:-local} --min 0 --max 4 --threads 8 --grace 25s
