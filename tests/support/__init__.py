"""What the tests of several folders share: local jobs, scripted workers and sample output."""
