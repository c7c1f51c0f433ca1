"""Measuring schedules under load, on real hardware or in simulation."""
