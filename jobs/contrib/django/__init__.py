"""The Django app. Add "jobs.contrib.django" to INSTALLED_APPS."""

from __future__ import annotations

from jobs.contrib.django.inbox import first_time, prune_inbox

__all__ = ["first_time", "prune_inbox"]
