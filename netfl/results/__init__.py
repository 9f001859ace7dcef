"""Result files, summaries and plots."""
