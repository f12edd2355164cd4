"""`ValueScheduleCallback`, which builds on the curves and clocks of `lr_schedule`."""
