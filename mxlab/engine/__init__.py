"""Running a model under plans: calibrate, measure, predict."""
