"""`milepost simulate`: a trace, in virtual time, through the production decisions and against simulated engines."""
