import pytest

from tests.support.data import chat, open_tokenizer, stock_template, texts, tokenize
from torchft import DataError

SHORT = [chat(f"Q{number}", "A") for number in range(9)]
TURNS = ["a", "b", "c", "d", "e", "f" * 99]


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_a_long_chat_keeps_the_whole_turns_that_fit(template):
    tokenizer = open_tokenizer(template=template and stock_template(template))
    limit = tokenize([chat(*TURNS[:4])], tokenizer).longest
    for room, turns in (limit, 4), (limit - 1, 2):
        found = texts([chat(*TURNS), *SHORT], tokenizer, max_seq_len=room)
        assert found == texts([chat(*TURNS[:turns]), *SHORT], tokenizer)
    assert tokenize([chat(*TURNS), *SHORT], tokenizer, max_seq_len=limit).counts == {"shortened": 1}


def test_a_record_whose_last_reply_is_the_point_is_dropped():
    assert tokenize([chat(*TURNS), *SHORT], max_seq_len=60, train_on="last_turn").counts == {"overlong": 1}
    labelled = [record | {"label": True} for record in [chat(*TURNS), *SHORT]]
    assert tokenize(labelled, max_seq_len=60, form="labelled").counts == {"overlong": 1}


def test_losing_over_a_tenth_needs_the_users_word():
    long = chat("Q", "A" * 99)
    assert len(tokenize([long, *SHORT], max_seq_len=60)) == 9
    with pytest.raises(DataError, match=r'12% of train_data .* 1 are dropped and 1 shortened.*"turns"'):
        tokenize([long, chat(*TURNS), *SHORT], max_seq_len=60)
    assert len(tokenize([long, chat(*TURNS), *SHORT], max_seq_len=60, overlong="turns")) == 10
