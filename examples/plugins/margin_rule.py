from mercury.extend import Draft, Prediction, Refined, register


@register
def margin(draft: Draft, prediction: Prediction) -> Refined:
    """An equal share in each pass, first where the best token leads the second by most."""
    best = prediction.logits().softmax(1).topk(2).values
    rank, slots = draft.rank(best[:, 0] - best[:, 1])
    return draft.reveal(prediction.draw(), rank * draft.passes_left < slots)
