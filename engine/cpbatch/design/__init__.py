"""Generation of the stimulus list, trial list and Praat files for a new experiment."""
