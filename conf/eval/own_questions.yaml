# Asks the questions in `data`, a table or a file of JSON records, and looks for each one's answer in its reply.
kind: own_questions
concurrency: 32
