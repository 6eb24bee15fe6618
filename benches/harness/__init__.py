"""What the scripts that time the yardstick's workloads share."""
