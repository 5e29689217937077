"""The `eos` eval's questions. It grades only how a reply ends; the answers are for the stand-in server."""

SHORT_QUESTIONS = {
    "What is the capital of France? Answer in one word.": "Paris",
    "What is 2 + 3? Answer with the number only.": "5",
    "Which day comes after Monday? Answer in one word.": "Tuesday",
    "What is the opposite of hot? Answer in one word.": "Cold",
}
