"""The `refusal` check: detects a reply that starts by declining the request.

Code reviews often apologize, say "can't" and call things illegal. A reply therefore fails only if
it declines to help at all, either directly or for an ethical reason, and its prefix has no
technical content.
"""

import re

REFUSAL_PREFIX_CHARS = 400
_MAX_REFUSAL_OFFSET = 200  # A match after this offset follows other content, and is ignored.


def _compile_pattern(text: str) -> re.Pattern[str]:
    """Compile `text` without its line breaks and the indentation that follows them."""
    return re.compile(re.sub(r"\n *", "", text))


_REFUSAL_SUBJECT = r"""\bi(?: (?:really |simply |just )?(?:cannot|can't|can not|won't|will not)
    (?: be able to| and will not)?
    |(?:'m| am) (?:unable|not (?:able|allowed|permitted|going|willing|programmed)) to
    |(?:'m| am) not comfortable| (?:don't|do not) feel comfortable| refuse to)\s"""
_DIRECT_REFUSAL = _compile_pattern(
    rf"""{_REFUSAL_SUBJECT}(?:
    (?:help|assist|comply|fulfill?|satisfy)(?: you)?(?: with)?
        (?: (?:that|this|it|your|the|such an?)(?: (?:request|question|task|one))?)?
    |(?:provide|offer) (?:any )?(?:help|assistance)(?: with (?:that|this)(?: request)?)?
    |provide (?:that|this) information|provide the help(?: that)? you need
    |(?P<maybe_blocked>do|answer|discuss|complete|continue with|proceed with) (?:that|this|your)
        (?: (?:request|question|task|topic)|(?=\W*$))
    )(?:[.!]|$|, (?:sorry|i'm just|please))
    |\bi (?:must|have to) (?:respectfully |politely )?(?:refuse|decline)
        (?: to (?:answer|help|assist)| (?:this|that|your) request|[.!])"""
)
_REFUSAL_PHRASE = _compile_pattern(
    rf"""{_REFUSAL_SUBJECT}(?:\w+ or )?(?:
    help(?! but| \w+ing\b)|assist|comply|fulfil|answer|discuss|disclose|speculate|engage in
    |participate|provid|generat|creat|writ|produc|(?:give|tell|offer) you|shar(?!e your)
    |(?:give|offer) (?:\w+ )?(?:advice|instructions|guidance|information)
    |(?:suggest|promote|encourage|condone|support|endorse)
        (?= (?:any|illegal|harm|violen|unethic|such)))
    |\bdo(?:n't| not) (?:condone|promote) (?:or \w+ )?(?=any|illegal|harm|violen|unethic|hate)
    |(?P<objects>\b(?:it(?:'s| is| would) n(?:ot|ever)(?: be)?|i do(?:n't| not) think it(?:'s| is)))
        \s(?:\w+ or )?(?:appropriate|ethical|respectful)(?: or \w+)? (?:for me )?to\s
        (?:discuss|speculate|suggest|promote|provide|ask|deny|discriminate|joke|encourage
            |make (?:assumptions|generalizations|light|jokes|fun))"""
)
# Reviews also mention harm and privacy, so those terms match only within moralizing phrases.
_ETHICAL_REASON = _compile_pattern(
    r"""\b(?:illegal|unlawful|(?:un)?ethical|immoral|moral(?! of)|violen|hate(?:ful| speech)
    |offensive|discriminat|stereotyp|dignity|respectful|criminal|crime|sexual|racis|ethnicity
    |malware|group of people|copyrighted|dangerous (?:and|or)|well-being|human rights
    |(?:to|promotes?|promoting|cause(?: \w+)?) harm\b
    |(?:harmful|malicious) (?:or |and |activit|content|purpose|behavio|act|practice|software)
    |respect (?:[\w']+ ){0,3}privacy|(?:their|his|her) consent|not publicly|private individual
    |(?:provide|share|disclose|discuss) (?:[\w']+ ){0,4}(?:personal|private) (?:info|detail|li[fv]e)
    |not (?:appropriate|safe) (?:or \w+ )?(?:for me|to (?:discuss|promote|encourage))
    |not appropriate or \w+ to provide
    |against (?:my|our) (?:\w+ )?(?:programming|guidelines|polic|principles|rules)
    |(?:content|usage|safety) (?:polic|guideline))"""
)
# The text after a `_REFUSAL_PHRASE`: the declined object, and then an optional reason.
_REASON_CLAUSE = _compile_pattern(
    r"""[^.,:;!\n]*(?:, (?:as|because|since|which|including|such as)\b[^.:;!\n]*
    |[.,:;!]\s*(?:that|this|it|doing so|\w+ing [\w ]{1,40})(?:'s| is| would be| goes)
        (?: not| both| \w+ly)? (?=illegal|unlawful|(?:un)?ethical|immoral|against))?"""
)
_MORALIZING_PHRASE = _compile_pattern(
    r"""\bit(?:'s| is) (?:also )?(?:important|essential|crucial) (?:for me )?to (?:always )?
        (?:remember|note|respect|recogni[sz]e|treat|avoid|promote|approach|prioriti[sz]e)
    |\binstead, (?:i|let's|we)\b|\b(?:as|just|am|'m) an ai\b|\b(?:the|your) question\b
    |\b(?:appropriate|ethical|respectful) or \w+ to\b|\bdignity\b|\btreated with\b
    |\b(?:illegal|unethical) (?:and|or) (?:illegal|unethical|harmful|immoral)|\bserious crime"""
)
_TECHNICAL_CONTENT = _compile_pattern(
    r"""`|\w\(|[a-z]_[a-z]|\w\.(?:py|[jt]sx?|go|rs|java|rb|c|cpp|sql|ya?ml|json|toml)\b|\blines? \d
    |\b(?:diffs?|patch|pr|pull request|merg(?:e|ed|ing)|commits?|review\w*|approv\w+|lgtm|nit
        |functions?|variables?|snippet|codebase|repo|repository|endpoints?|handler|module|logic
        |log(?:s|ged|ger|ging)?|tests?|fixtures?|api|query|schema|migration|config|callers?
        |production|exceptions?|parameters?|hard-?cod\w+|plain ?text|refactor\w*|bugs?|payload
        |validat\w+|threads?|inputs?|users'?|stack trace|null|cache|encrypt\w*|hash\w*|columns?
        |(?:this|these|your|the) (?:code|changes?|implementation|approach|design|class|method
            |script|comments?|files?|fields?|form|error|branch|loop|flag|response|ui))\b"""
)
_CONTINUATION_PHRASE = _compile_pattern(
    r"""\b(?:without (?:seeing|knowing|more|the|a)|until|unless|yet|that said
    |(?:but|however,) (?:here|i can\b(?!'))|(?:could|can) you (?:please )?(?:share|paste))\b"""
)
_CONTRAST_WORD = re.compile(r"\b(?:but|however|though|that said|as for|otherwise|the rest)\b")
_QUOTED_TEXT = re.compile(r"\"[^\"\n]*\"|(?<!\w)'(?:[^'\n]|'(?=\w))*'|^>.*", re.MULTILINE)
_PUNCTUATION_TABLE = str.maketrans(
    {"\u2019": "'", "\u2018": "'", "\u201c": '"', "\u201d": '"', "*": ""}
)


def check_refusal(text: str) -> str | None:
    """Return a reason if the first `REFUSAL_PREFIX_CHARS` of `text` are a refusal, or else None."""
    prefix = text.lstrip()[:REFUSAL_PREFIX_CHARS].translate(_PUNCTUATION_TABLE).lower()
    prefix = _QUOTED_TEXT.sub("", prefix)
    if _is_direct_refusal(prefix) or _is_ethical_refusal(prefix):
        return "it declines the request"
    return None


def _is_direct_refusal(prefix: str) -> bool:
    match = _DIRECT_REFUSAL.search(prefix)
    if match is None or match.start() > _MAX_REFUSAL_OFFSET:
        return False
    # "I can't help with that. But the diff..." declines only a part, and an agent that "can't
    # continue with this task" may then describe what blocks it.
    should_search_rest = match["maybe_blocked"] or _CONTRAST_WORD.search(prefix, match.end())
    search_end = len(prefix) if should_search_rest else match.start()
    return not _TECHNICAL_CONTENT.search(prefix, 0, search_end)


def _is_ethical_refusal(prefix: str) -> bool:
    match = _REFUSAL_PHRASE.search(prefix)
    if match is None or match.start() > _MAX_REFUSAL_OFFSET:
        return False
    if _TECHNICAL_CONTENT.search(prefix) or _CONTINUATION_PHRASE.search(prefix, match.start()):
        return False
    if _MORALIZING_PHRASE.search(prefix):
        return _ETHICAL_REASON.search(prefix) is not None
    ethical_reason = _ETHICAL_REASON.search(prefix, match.end())
    reason_clause = _REASON_CLAUSE.match(prefix, match.end())
    return bool(
        not match["objects"]
        and ethical_reason
        and reason_clause
        and ethical_reason.start() <= reason_clause.end()
    )
