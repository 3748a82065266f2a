from typing import Any

from django.db import migrations


def compare_bytes(apps: Any, editor: Any) -> None:
    """MySQL's text compares equal whatever the case, accents or trailing spaces, and a key must not."""
    if editor.connection.vendor == "mysql":
        editor.execute(
            "ALTER TABLE jobs_inbox "
            "MODIFY actor varbinary(1020) NOT NULL, MODIFY idempotency_key varbinary(1020) NOT NULL"
        )


class Migration(migrations.Migration):
    dependencies = [("jobs_queue", "0001_initial")]

    operations = [
        migrations.RunPython(
            compare_bytes, migrations.RunPython.noop, atomic=False, hints={"model_name": "inboxrecord"}
        )
    ]
