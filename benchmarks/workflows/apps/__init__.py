"""The same five-step workflow in each framework. These files are copied into an application."""
