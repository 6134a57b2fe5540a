from dataclasses import dataclass

from mercury.extend import Grade, Item, QuestionTask, register


@register
@dataclass(frozen=True)
class Backwards(QuestionTask):
    name = "backwards"
    words: tuple[str, ...] = ()

    def items(self) -> dict[int, Item]:
        return dict(enumerate(Item(f"Spell {word} backwards.", word[::-1]) for word in self.words))

    def grade(self, item: Item, text: str) -> Grade:
        answer = text.strip().lower()
        return Grade(answer or None, answer == item.gold)
