"""What any daemon needs: listeners, logs, metrics, systemd, threads and garbage collection."""
