"""The verdict on a run, and its views: the console, the terminal, HTML and notifications."""
