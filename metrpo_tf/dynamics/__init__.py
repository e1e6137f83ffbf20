"""The world model: an ensemble of dynamics models, its trainers and its sampling modes."""
