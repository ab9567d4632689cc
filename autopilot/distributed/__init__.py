"""What autopilot needs to work on several ranks, under DDP or FSDP2."""
