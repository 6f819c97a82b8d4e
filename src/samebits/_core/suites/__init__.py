"""What can be asked for: ops, checks, shapes, cases, schedules and suite files. No torch."""
