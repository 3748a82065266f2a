"""Jobs that wait in the database: the mover writes them there, and the dispatcher takes them through the gates."""
