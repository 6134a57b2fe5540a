from dataclasses import dataclass

from mercury.extend import FileTask, Grade, Item, register


@register
@dataclass(frozen=True)
class Capitals(FileTask):
    name = "capitals"
    columns = "country", "capital"

    def item(self, row: dict[str, str]) -> Item:
        return Item(f"What is the capital of {row['country']}?", row["capital"], row["capital"])

    def grade(self, item: Item, text: str) -> Grade:
        return Grade(text.strip() or None, item.gold in text)
