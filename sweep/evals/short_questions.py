"""The EOS check's questions. It grades how a reply ends, so only the stand-in server uses the answers."""

SHORT_QUESTIONS = {
    "What is the capital of France? Answer in one word.": "Paris",
    "What is 2 + 3? Answer with the number only.": "5",
    "Which day comes after Monday? Answer in one word.": "Tuesday",
    "What is the opposite of hot? Answer in one word.": "Cold",
}
