from freqdiff.runtime.dispatcher import SECONDS_TO_WAIT_FOR_A_FREE_CARD, Slot, SlotSize, choose_slot


def slots_on(*cards):
    return [Slot(SlotSize(1, {}), [], since=0, card=card) for card in cards]


def test_six_runs_use_all_of_four_cards():
    slots = slots_on(*"aaabbbcccddd")
    for _ in range(6):
        choose_slot(slots, now=1).work = "a run"
    assert sorted(sum(bool(slot.work) for slot in slots if slot.card == card) for card in "abcd") == [
        1,
        1,
        2,
        2,
    ]


def test_a_card_is_shared_only_once_the_other_slots_have_had_time_to_start():
    busy, free, _ = slots = slots_on("a", "a", None)
    assert choose_slot(slots, now=1) is busy
    busy.work = "a run"
    assert choose_slot(slots, now=1) is None
    assert choose_slot(slots, now=SECONDS_TO_WAIT_FOR_A_FREE_CARD + 1) is free
