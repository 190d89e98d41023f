"""Tokenization of a request, and an index of the lexicon's phrases (cues) that occur in it."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from string import Template

_LEXICON = tomllib.loads(Path(__file__).with_name("lexicon.toml").read_text("utf-8"))
CUES: tuple[str, ...] = tuple(_LEXICON["cues"])
_STOP_WORDS, _LEAD_INS = frozenset(_LEXICON["skipped"]), frozenset(_LEXICON["lead_ins"])
_POSSESSIVES: dict[str, str] = _LEXICON["possessives"]
_TOKEN = re.compile(r"`[^`\n]{1,80}`|[\w*]+(?:[./]+[\w*]+)*(?:/|\(\))?|[.,;:!?\n\u2014]| - ")
_FILE_NAME = re.compile(r"[\w*./-]+\.(?:[a-z]{1,4}|swift|proto|scala|svelte|gradle)|\w+file|readme")
_CLAUSE_BREAKS = {*".,;:!?\n\u2014", " - "}
_CONNECTIVES = {"and", "then", "but", "so", "please", "pls", "plz", "kindly", "lets", "just"}
_REQUEST_BIGRAMS = {
    *product(("can", "could", "would", "will"), ("you", "u", "we", "someone")),
    *product(("need", "needs", "want", "like", "you", "have", "time", "is"), ("to",)),
    *product(("help",), ("me", "us")),
    ("we", "should"),
    ("we", "must"),
}
_CLAUSE_START_MARKER = "^"


class _TrieNode:
    __slots__ = ("children", "cues")

    def __init__(self) -> None:
        self.cues: set[str] = set()
        self.children: dict[str, _TrieNode] = {}


def _expand_phrase(phrase: str) -> Iterator[tuple[str, ...]]:
    """Yield each word sequence that `phrase` matches: `a|b c?` yields `a c`, `a`, `b c` and `b`."""
    slots = [[*slot.rstrip("?").split("|"), *[""] * slot.endswith("?")] for slot in phrase.split()]
    for choice in product(*slots):
        yield tuple(" ".join(choice).replace("_", " ").split())


def _build_trie() -> dict[str, _TrieNode]:
    root = _TrieNode()
    word_lists = {name: "|".join(words) for name, words in _LEXICON["lists"].items()}
    for cue, phrases in _LEXICON["cues"].items():
        for phrase in phrases:
            for words in _expand_phrase(Template(phrase).substitute(word_lists)):
                node = root
                for word in words:
                    node = node.children.get(word) or node.children.setdefault(word, _TrieNode())
                node.cues.add(cue)
    return root.children


_PHRASE_TRIE = _build_trie()
_CLAUSE_START_TRIE = _PHRASE_TRIE.pop(_CLAUSE_START_MARKER).children


class CueIndex:
    """The tokens of a text in `words`, and the token indexes of each cue in `positions`."""

    def __init__(self, text: str) -> None:
        self.file_names: set[str] = set()
        self.positions: dict[str, list[int]] = defaultdict(list)
        self.words, self.clause_starts = self._tokenize_text(text)
        match_end = 0
        for index, word in enumerate(self.words):
            if index >= match_end and word in _PHRASE_TRIE:
                match_end = self._record_longest_match(_PHRASE_TRIE[word], index)
            if index in self.clause_starts and word in _CLAUSE_START_TRIE:
                self._record_longest_match(_CLAUSE_START_TRIE[word], index)

    def has_nearby_pair(self, first: str, second: str, max_distance: int) -> bool:
        """Return whether cue `second` follows `first` within `max_distance` words of one clause."""
        return any(
            0 < end - start <= max_distance and _CLAUSE_BREAKS.isdisjoint(self.words[start:end])
            for start in self.positions.get(first, ())[:8]
            for end in self.positions.get(second, ())[:8]
        )

    def _record_longest_match(self, node: _TrieNode, start: int) -> int:
        """Record the cues of the longest phrase at index `start`, and return its end index."""
        cues, end = node.cues, start + bool(node.cues)
        for index in range(start + 1, len(self.words)):
            if (child := node.children.get(self.words[index])) is None:
                break
            node = child
            if node.cues:
                cues, end = node.cues, index + 1
        for cue in cues:
            self.positions[cue].append(start)
        return end

    def _tokenize_text(self, text: str) -> tuple[list[str], set[int]]:
        """Return the tokens, and the indexes at which a token could be a clause's main verb."""
        words: list[str] = []
        clause_starts, is_clause_start, previous = set(), True, ""
        for token in _TOKEN.findall(text.lower().replace("'", "").replace("\u2019", "")):
            if token in _POSSESSIVES:
                self.positions[_POSSESSIVES[token]].append(len(words))
            if token not in _STOP_WORDS:
                if is_clause_start:
                    clause_starts.add(len(words))
                is_literal = token.isalpha() or token in _CLAUSE_BREAKS
                words.append(token if is_literal else self._classify_token(token))
            begins_clause = (
                token in _CLAUSE_BREAKS
                or token in _CONNECTIVES
                or (previous, token) in _REQUEST_BIGRAMS
            )
            is_clause_start = begins_clause or (is_clause_start and token in _LEAD_INS)
            previous = token
        return words, clause_starts

    def _classify_token(self, token: str) -> str:
        """Return the lexicon's placeholder for `token`, and record it if it is a file name."""
        token = token.strip("`")
        if token.isdigit():
            return "NUMBER" if len(token) < 4 and token not in ("0", "1") else "NAME"
        if token.endswith("/") or ("*" in token and token.strip("*")):
            return "FOLDER"
        if _FILE_NAME.fullmatch(token) and token not in ("e.g", "i.e", "node.js", "next.js"):
            self.file_names.add(token)
            return "FILE"
        return "NAME"
