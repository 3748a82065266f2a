"""Looking jobs up, and moving a waiting one to another time."""

from jobs.history.rescheduling import reschedule
from jobs.history.searching import Attempt, JobRecord, search, show

__all__ = ["Attempt", "JobRecord", "reschedule", "search", "show"]
