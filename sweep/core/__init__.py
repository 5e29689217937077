"""What every package needs: statuses, errors, secrets, paths and files."""
