"""What an application declares and configures, and the Dramatiq broker that ties it together."""
