from sweep.workloads import CustomWorkload

POLICY = "You answer support tickets for a phone shop. Be brief and polite."
FAULTS = ["will not charge", "has a cracked screen", "drops calls", "gets hot"]


class Tickets(CustomWorkload):
    long_share: float = 0.1

    def request(self, index, random):
        question = f"Ticket {random.randrange(10**6)}: my phone {random.choice(FAULTS)}."
        is_long = random.random() < self.long_share
        return {
            "messages": [{"role": "system", "content": POLICY}, {"role": "user", "content": question}],
            "max_tokens": 64 if is_long else 8,
        }
