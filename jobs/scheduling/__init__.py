"""Schedules that are set at run time, and kept in the database."""
