"""Pressing keys so that applications get exactly what was asked for."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sandbox.server.backends import OverLimit, ToolError, Unavailable
from sandbox.server.backends.resources.vm.helper import Helper
from sandbox.server.backends.resources.vm.in_box import service
from sandbox.server.backends.resources.vm.in_box.keymap import BATCH, Provided
from sandbox.server.backends.resources.vm.input import keys
from sandbox.server.backends.resources.vm.vnc.connection import Vnc

MAX_HELD = 10


class Keyboard:
    """Sends key events, and tracks which keys are down."""

    def __init__(self, vnc: Vnc, helper: Helper | None) -> None:
        self._vnc = vnc
        self._helper = helper
        #: For each key that is down, oldest first, the keysym that it went down as.
        self.held: dict[int, int] = {}

    async def type(self, keysyms: list[int]) -> None:
        """Type as though no key were held and Caps Lock were off."""
        self._check_typable(keysyms)
        done = 0
        while done < len(keysyms):
            try:
                provided = await self._provide(keysyms[done : done + BATCH])
            except ToolError as error:
                error.args = (f"Typed {done} of {len(keysyms)} characters. {error}",)
                raise
            with self._held_keys_lifted(), self._caps_lock_off(provided.caps_lock):
                for keysym in keysyms[done : done + provided.count]:
                    self._tap(keysym)
            done += provided.count

    async def press(self, chord: list[int]) -> None:
        """Put keys down, in order. Those that are down already stay so."""
        new = [keysym for keysym in dict.fromkeys(chord) if keysym not in self.held]
        if len(self.held) + len(new) > MAX_HELD:
            raise OverLimit(f"At most {MAX_HELD} keys can be down at once. Use vm:key_up.")
        if not new:
            return
        self._check_typable(new)
        shift = {keys.SHIFT, keys.SHIFT_RIGHT} & {*self.held, *new}
        sent = [keys.shifted(keysym) if shift else keysym for keysym in new]
        provided = await self._provide(sent)
        if provided.count < len(sent):
            raise OverLimit("The keyboard has too few spare keys for this chord.")
        for keysym, as_sent in zip(new, sent, strict=True):
            with self._caps_lock_off(provided.caps_lock and keys.is_character(keysym)):
                self._vnc.key(as_sent, True)
            self.held[keysym] = as_sent

    def release(self, keysyms: Collection[int]) -> None:
        for keysym in reversed(list(self.held)):
            if keysym in keysyms:
                self._vnc.key(self.held.pop(keysym), False)

    def _check_typable(self, keysyms: list[int]) -> None:
        if not self._helper and not all(map(keys.is_on_every_keyboard, keysyms)):
            raise Unavailable(
                "A VNC server may drop characters beyond ASCII, so nothing was typed. Paste the "
                "text with vm:clipboard, or have the operator set this desktop's `display`."
            )

    async def _provide(self, keysyms: list[int]) -> Provided:
        """Have the helper map keys to as many of these keysyms as fit, and at least the first."""
        if not self._helper:
            await self._vnc.refresh()  # the keyboard's lights come with the pixels
            return Provided(len(keysyms), self._vnc.caps_lock)
        await self._vnc.flush()
        held = list(self.held.values())
        return await self._helper.call(service.provide_keys, keysyms, held)

    @contextmanager
    def _held_keys_lifted(self) -> Iterator[None]:
        for keysym in self.held.values():
            self._vnc.key(keysym, False)
        yield
        for keysym in self.held.values():
            if keys.is_modifier(keysym):  # any other would be typed a second time
                self._vnc.key(keysym, True)

    @contextmanager
    def _caps_lock_off(self, is_on: bool) -> Iterator[None]:
        if is_on:
            self._tap(keys.CAPS_LOCK)
        yield
        if is_on:
            self._tap(keys.CAPS_LOCK)

    def _tap(self, keysym: int) -> None:
        self._vnc.key(keysym, True)
        self._vnc.key(keysym, False)
