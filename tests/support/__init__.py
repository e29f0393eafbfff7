"""What tests share: a client, the daemon in this process or as a command, and waiting."""
