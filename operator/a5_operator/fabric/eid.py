"""Reads die, port, function entity and kind out of an EID, the 16-byte address of a UB port."""

from dataclasses import dataclass
from enum import Enum


class EidKind(Enum):
    UB = "UB"
    UBG = "UBG"
    UBOE = "UBoE"


@dataclass(frozen=True, slots=True)
class Eid:
    text: str
    die: int
    port: int | None
    """None for a group EID, which stands for all ports of its function entity."""
    entity: int
    kind: EidKind

    @property
    def port_name(self) -> str:
        return f"{self.die}/{self.port}"

    @property
    def uboe_ip(self) -> str | None:
        """The IPv4 address in a UBoE EID, unless it is unset or self-assigned."""
        raw = bytes.fromhex(self.text)
        if self.kind is not EidKind.UBOE or raw[6] in (0, 0xFE):
            return None
        return f"{raw[6]}.{raw[12]}.{raw[13]}.{raw[14]}"


GROUP_PORT = 0x3F
_LAST_CARD_PORT = 9
_KIND_BY_DIGIT = dict.fromkeys("89abAB", EidKind.UBG) | dict.fromkeys("cdefCDEF", EidKind.UBOE)


def kind_of(text: str) -> EidKind:
    """The two top bits of byte 7."""
    return _KIND_BY_DIGIT.get(text[14], EidKind.UB)


def decode_server(text: str) -> Eid:
    """The layout of Atlas 850 and 950."""
    raw = bytes.fromhex(text)
    port = raw[5] & 0x3F
    return Eid(text, raw[5] >> 6, None if port == GROUP_PORT else port, raw[6] & 0x7F, kind_of(text))


def decode_card(text: str) -> Eid:
    """The layout of Atlas 350."""
    raw = bytes.fromhex(text)
    port = (raw[15] >> 3) & 0x0F
    entity = ((raw[6] << 8 | raw[7]) >> 5) & 0x1F
    return Eid(text, (raw[15] >> 2) & 1, None if port > _LAST_CARD_PORT else port, entity, EidKind.UB)
