"""Conventional names of splits and of the normal class."""

import re
import unicodedata
from collections.abc import Iterable

type Words = tuple[str, ...]


def parse_word_set(text: str) -> frozenset[str]:
    """Return the whitespace-separated words of `text`."""
    return frozenset(text.split())


IMAGE_WORDS = parse_word_set(
    "image images img imgs jpegimages jpeg photo photos picture pictures pics"
)
_STOP_WORDS = IMAGE_WORDS | parse_word_set("set sets data dataset split files samples de d")
_SPLIT_SUFFIX = "(?:s|sets?|data|dataset|images|imgs|split|s?daten|s?satz|集|数据|データ|用)?"
_SPLIT_NAMES = {
    "train": "train|training|trainval|trn|learn|learning|entrainement|apprentissage|"
    "entrenamiento|treino|treinamento|addestramento|allenamento|trening|treningowy|egitim|"
    "latih|обучение|训练|訓練|学習|학습|훈련",
    "val": "val|valid|validate|validation|dev|devel|development|validacion|validacao|"
    "validazione|validierung|validatie|walidacja|dogrulama|validasi|валидация|验证|驗證|検証|검증",
    "test": "test|testing|tst|holdout|heldout|unseen|prueba|teste|testen|testowy|essai|prova|"
    "uji|тест|测试|測試|テスト|테스트",
    "eval": "eval|evaluate|evaluation|evaluacion|avaliacao|評価|评估",
}
_DEFECT = "(?:defects?|defective|anomaly|anomalies|anomalous|faults?|faulty|damaged?|findings?)"
_NORMAL_NAME = re.compile(
    "(?:good|ok|okay|normal|nominal|pass|passed|healthy|intact|undamaged|flawless|conforming|"
    f"background|(?:no|non|not|without){_DEFECT}|{_DEFECT}free)(?:parts?)?"
)


def split_words(name: str) -> Words:
    """Return the words and numbers of `name`, in lower case and without accents."""
    if not name.isascii():
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
        name = unicodedata.normalize("NFC", unaccented)
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def get_distinctive_words(name: str) -> Words:
    """Return the words of `name`, without numbers and stop words such as "data"."""
    words = split_words(name)
    return tuple(word for word in words if word not in _STOP_WORDS and not word.isdigit())


def parse_split_name(name: str) -> tuple[str | None, Words]:
    """Return the split in `name` ("train", "val", "test", "eval" or None), and its other words."""
    words = get_distinctive_words(re.sub(r"(?i)(hold|held)[\W_]?out", "holdout", name))
    for split, pattern in _SPLIT_NAMES.items():
        other_words = [
            word for word in words if not re.fullmatch(f"({pattern}){_SPLIT_SUFFIX}", word)
        ]
        if len(other_words) < len(words):
            return split, tuple(other_words)
    return None, words


def is_normal_name(name: str) -> bool:
    """Return whether `name` is conventional for the normal class, such as "OK" or "no_defect"."""
    return _NORMAL_NAME.fullmatch("".join(get_distinctive_words(name))) is not None


def find_normal_class(classes: Iterable[str]) -> int | None:
    """Return the index of the conventional normal name in `classes`, if there is exactly one."""
    indices = [index for index, name in enumerate(classes) if is_normal_name(name)]
    return indices[0] if len(indices) == 1 else None
