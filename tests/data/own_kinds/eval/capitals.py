import re

from sweep.evals import Eval, Question

CAPITALS = {
    "France": "paris",
    "Japan": "tokyo",
    "Kenya": "nairobi",
    "Peru": "lima",
    "Norway": "oslo",
    "Egypt": "cairo",
    "Canada": "ottawa",
    "Spain": "madrid",
}


class Capitals(Eval):
    wording: str = "What is the capital of {}? Answer in one word."

    def load_questions(self):
        return [Question(self.wording.format(country), expected=city) for country, city in CAPITALS.items()]

    def read(self, reply):
        words = re.findall(r"\w+", reply.text.lower())
        return words[-1] if words else None
