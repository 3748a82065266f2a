"""The outbox on a SQLAlchemy engine."""
