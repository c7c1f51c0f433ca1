"""The jobs that measure: evaluate, calibrate, profile, bench and doctor."""
