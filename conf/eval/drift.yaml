# Stores the log-probabilities with which the server continues some text, alone and in a batch, so that two arms
# or runs can be compared. The batch is as large as the point that it follows, and at least 32.
kind: drift
