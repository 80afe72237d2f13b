"""Generates the dispatcher. Its code holds no address of this process, so it can be cached."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from kachel.dialect.context import parse
from kachel.lowering.codegen.frame import Slot
from kachel.runtime.call import abi
from kachel.runtime.call.abi import ArrayField, DtypeField, Header, Pointer, fields_at
from kachel.runtime.call.guard_code import GuardBuilder
from kachel.runtime.call.guards import Instruction
from kachel.runtime.call.overlap_code import OverlapBuilder
from kachel.runtime.jit.builder import I64, WORD, Operand
from kachel.runtime.jit.code import Build
from kachel.runtime.memory import SMALL_BYTES

_NEW = 65  # Py_tp_new
_DECLINED = 1
_MAX_FORM, _MAX_WORDS = 256, 512
_LOCATED = ("fingerprint", "enter", "run", "run_steps", "poll", "join", "table")
_EXACT, _GENERAL, _SLOW, _AFTER_FAULT = range(4)
"""The items of the tuple that owns an `enter`."""


def _append(items: I64, item: Operand) -> None:
    """A list is its length, then its items."""
    length = items[0] + 1
    items[0] = length
    items[length] = item


class DispatcherBuilder(OverlapBuilder, GuardBuilder):
    def build(self) -> Build[list[str]]:
        """The metadata names the addresses that `abi.address_of` must fill `table` with."""
        self.define_run()
        self.define_run_steps()
        self.define_poll()
        self.define_join()
        self.define_describe()
        self.define_key()
        self.define_result()
        self.define_overlaps()
        self.define_run_guards()
        self.define_launch()
        self.define_replay()
        self.define_fingerprint()
        self.define_enter()
        for name in _LOCATED:
            with self.function(f"locate_{name}", 0):
                self.ret(self.address_of(name))
        self.global_words("table", len(self.table))
        return parse(self.text()), [f"locate_{name}" for name in _LOCATED], self.table

    def new_list(self, capacity: int) -> I64:
        items = self.stack(1 + capacity)
        items[0] = 0
        return items

    def ret_object(self, borrowed: Operand) -> None:
        self.python("Py_IncRef", borrowed)
        self.ret(borrowed)

    def ret_if_zero(self, value: I64, result: Operand) -> None:
        with self.when(value.equals(0)):
            self.ret(result)

    def copy_words(self, target: I64, source: I64, count: I64) -> None:
        self.python("memcpy", target, source, count * WORD)

    def define_describe(self) -> None:
        """Append an argument to three lists. It returns 0 for one that has no fingerprint.

        `words` gets extents, strides and numbers, and `form` all else that checks read.
        """
        with self.function("describe", 4) as (item, form, words, arrays):
            scratch = self.stack(1)
            has_room = (form[0] < _MAX_FORM - 2) & (words[0] < _MAX_WORDS - 2 * abi.MAX_RANK)
            self.ret_if_zero(has_room, 0)
            kind = item.field(abi.TYPE)

            def is_a(*types: type) -> I64:
                return reduce(or_, [kind.equals(self.external(x.__name__)) for x in types])

            with self.when(item.equals(self.external("None")) | is_a(str, bool)):
                _append(form, item)
                self.ret(1)
            _append(form, kind)
            with self.when(is_a(np.ndarray)):
                _append(arrays, item)
                self.describe_array(item, form, words)
                self.ret(1)
            with self.when(is_a(tuple)):
                length = self.python("PyTuple_Size", item)
                _append(form, length)
                with self.loop(length) as position:
                    inner = self.python("PyTuple_GetItem", item, position)
                    self.ret_if_zero(self.call("describe", inner, form, words, arrays), 0)
                self.ret(1)
            with self.when(is_a(int)):
                _append(words, self.python("PyLong_AsLongLongAndOverflow", item, scratch))
                self.ret(scratch.field(0, 32).equals(0))
            for bits in dict.fromkeys(abi.NUMBER_BITS.values()):
                with self.when(is_a(*[x for x, size in abi.NUMBER_BITS.items() if size == bits])):
                    for start in range(0, bits, 64):
                        _append(words, item.field(abi.NUMBER + start // 8, min(bits, 64)))
                    self.ret(1)
            self.ret(0)

    def describe_array(self, array: I64, form: I64, words: I64) -> None:
        dtype, rank = array.field(ArrayField.DTYPE), array.field(ArrayField.RANK, 32)
        flags = array.field(ArrayField.FLAGS, 32) & (abi.ALIGNED | abi.WRITEABLE)
        kind, order = dtype.field(DtypeField.NUMBER, 32), dtype.field(DtypeField.BYTE_ORDER, 8)
        _append(form, kind * 2**32 | order * 2**16 | flags | rank)
        with self.loop(rank) as axis:
            _append(words, array.field(ArrayField.SHAPE)[axis])
            _append(words, array.field(ArrayField.STRIDES)[axis])

    def define_key(self) -> None:
        """The fingerprint of `args` and `kwargs` as new bytes, None, or null after an error.

        It is the list of their form and then their words, and is also left in `form`.
        """
        with self.function("key", 4) as (args, kwargs, form, arrays):
            words, cursor = self.new_list(_MAX_WORDS), self.stack(3)
            _append(form, self.external("epoch")[0])

            def describe(item: I64) -> None:
                with self.when(self.call("describe", item, form, words, arrays).equals(0)):
                    self.ret_object(self.external("None"))

            describe(args)
            cursor[0] = 0
            with self.when(kwargs), self.loop(self.python("PyDict_Size", kwargs)):
                self.python("PyDict_Next", kwargs, cursor, cursor + WORD, cursor + 2 * WORD)
                describe(cursor[1])
                describe(cursor[2])
            self.copy_words(form + (form[0] + 1) * WORD, words + WORD, words[0])
            self.ret(self.new_bytes(form, form[0] + 1 + words[0]))

    def new_bytes(self, start: I64, words: Operand) -> I64:
        return self.python("PyBytes_FromStringAndSize", start, words * WORD)

    def define_launch(self) -> None:
        """Replay a record: a new result, `_DECLINED`, or null after an error.

        `call` is the function for a fault, `args` and `kwargs`. What it allocates goes in `owned`.
        """
        with self.function("launch", 5) as (record, words, arrays, call, owned):
            header = fields_at(record, Header)
            frame, placed = self.stack(abi.MAX_REGISTERS), self.stack(abi.MAX_POINTERS)
            ends, scratch = self.stack(abi.MAX_POINTERS), self.stack(3)
            pointers = self.test_guards(record, header, words, frame)
            with self.when(header.awaits_torch):
                modules, name = self.external("modules"), self.external("torch")
                with self.when(self.python("PyDict_GetItem", modules, name)):
                    self.ret(_DECLINED)

            with self.loop(header.pointers) as number:
                row = fields_at(pointers, Pointer, number)
                ends[number] = 0
                with self.when(row.allocator):
                    array = self.python("PyObject_CallNoArgs", row.allocator)
                    placed[number] = self.own(owned, array)
                with self.when(row.dtype):
                    placed[number] = self.allocate(row, frame, owned, scratch)
                with self.when((row.allocator | row.dtype).equals(0)):
                    placed[number] = array = arrays[row.position + 1]
                    ends[number] = self.array_end(array, row.item_bytes, scratch)
                frame[row.slot] = placed[number].field(ArrayField.DATA)
            self.decline_overlaps(header, pointers, placed, ends)

            self.call("run", header.kernel, frame, header.keeps_gil)
            with self.when(frame[Slot.FAULT]):  # It has run, so it cannot be declined any more.
                with self.when(self.python("PyErr_Occurred")):  # A signal's handler raised it.
                    self.ret(0)
                scratch[0] = self.own(owned, self.new_bytes(frame, Slot.STOP + 1))
                scratch[1], scratch[2] = call[1], call[2]
                self.ret(self.python("PyObject_Vectorcall", call[0], scratch, 3, 0))
            with self.when(header.result_type):
                self.ret_tuple(header.result_type, placed, header.outputs, owned)
            with self.when(header.outputs):
                self.ret(self.call("result", placed[0]))
            self.ret_object(self.external("None"))

    def test_guards(self, record: I64, header: Any, words: I64, registers: I64) -> I64:
        """Fill the registers, or decline. It gives the address of the record's pointers."""
        limits = record + len(Header._fields) * WORD
        with self.loop(header.words) as number:
            is_within = words[number].within(limits[number * 2], limits[number * 2 + 1])
            self.ret_if_zero(is_within, _DECLINED)
        initial = limits + header.words * (2 * WORD)
        self.copy_words(registers, initial, header.registers)
        instructions = initial + header.registers * WORD
        with self.when(header.instructions):
            self.copy_words(registers + header.slots * WORD, words, header.words)
            passed = self.call("run_guards", registers, instructions, header.instructions)
            self.ret_if_zero(passed, _DECLINED)
        pointers: I64 = instructions + header.instructions * (len(Instruction._fields) * WORD)
        return pointers

    def own(self, owned: I64, new: I64) -> I64:
        """Keep a new reference until the replay ends, or return after an error."""
        self.ret_if_zero(new, 0)
        _append(owned, new)
        return new

    def allocate(self, row: Any, registers: I64, owned: I64, scratch: I64) -> I64:
        """As `memory.empty` does. `scratch` holds the arguments of `memory.pooled`."""
        shape = self.own(owned, self.python("PyTuple_New", row.rank))
        scratch[0], scratch[1], scratch[2] = row.item_bytes, shape, row.dtype
        with self.loop(row.rank) as axis:
            scratch[0] *= registers[row.shape + axis]
            extent = self.python("PyLong_FromLongLong", registers[row.shape + axis])
            self.ret_if_zero(extent, 0)
            self.python("PyTuple_SetItem", shape, axis, extent)
        is_large = scratch[0] > SMALL_BYTES
        with self.when(is_large):
            scratch[0] = self.own(owned, self.python("PyLong_FromLongLong", scratch[0]))
            scratch[0] = self.python("PyObject_Vectorcall", self.external("pooled"), scratch, 3, 0)
        with self.when(is_large.equals(0)):
            empty = self.external("empty")
            scratch[0] = self.python("PyObject_Vectorcall", empty, scratch + WORD, 2, 0)
        return self.own(owned, scratch[0])

    def decline_overlaps(self, header: Any, pointers: I64, placed: I64, ends: I64) -> None:
        """A new array ends at 0, and so overlaps nothing."""
        with (
            self.loop(header.written) as one,
            self.when(ends[one]),
            self.loop(header.pointers) as other,
        ):
            start, other_start = (placed[at].field(ArrayField.DATA) for at in (one, other))
            with self.when((one < other) & (start < ends[other]) & (other_start < ends[one])):
                rows = [fields_at(pointers, Pointer, at) for at in (one, other)]
                sizes, distance = rows[0].item_bytes + rows[1].item_bytes, ends[other] - 1 - start
                with self.when(self.call("overlaps", placed[one], placed[other], sizes, distance)):
                    with self.when(self.python("PyErr_Occurred")):
                        self.ret(0)
                    self.ret(_DECLINED)

    def define_replay(self) -> None:
        """`launch` for a `CallRecord`, which another thread may drop meanwhile."""
        with self.function("replay", 4) as (record, words, arrays, call):
            owned = self.new_list(3 * abi.MAX_POINTERS + 3)
            self.python("Py_IncRef", record)
            _append(owned, record)
            data = self.python("PyBytes_AsString", self.python("PyTuple_GetItem", record, 0))
            result = self.call("launch", data, words, arrays, call, owned)
            with self.loop(owned[0]) as position:
                self.python("Py_DecRef", owned[position + 1])
            self.ret(result)

    def define_result(self) -> None:
        """A new reference to an array, or to its one number if it has no axes."""
        with self.function("result", 1) as (array,):
            with self.when(array.field(ArrayField.RANK, 32)):
                self.ret_object(array)
            self.ret(self.python("PyObject_GetItem", array, self.external("()")))

    def ret_tuple(self, kind: I64, arrays: I64, count: I64, owned: I64) -> None:
        """As `tuple.__new__(kind, results)` does."""
        arguments = self.own(owned, self.python("PyTuple_New", 1))
        self.ret_if_zero(results := self.python("PyTuple_New", count), 0)
        self.python("PyTuple_SetItem", arguments, 0, results)
        with self.loop(count) as number:
            self.ret_if_zero(result := self.call("result", arrays[number]), 0)
            self.python("PyTuple_SetItem", results, number, result)
        construct = self.python("PyType_GetSlot", self.external("tuple"), _NEW)
        self.ret(self.call(construct, kind, arguments, 0))

    def new_key_lists(self) -> tuple[I64, I64]:
        """The `form` and the `arrays` that `key` fills."""
        return self.new_list(_MAX_FORM + _MAX_WORDS), self.new_list(_MAX_FORM // 2)

    def define_fingerprint(self) -> None:
        with self.function("fingerprint", 3) as (_, args, kwargs):
            self.ret(self.call("key", args, kwargs, *self.new_key_lists()))

    def define_enter(self) -> None:
        with self.function("enter", 3) as (owner, args, kwargs):
            (form, arrays), call = self.new_key_lists(), self.stack(3)
            call[0], call[1] = self.python("PyTuple_GetItem", owner, _AFTER_FAULT), args
            call[2] = self.external("None")
            with self.when(kwargs):
                call[2] = kwargs

            def look_up(table: int, key: I64) -> I64:
                self.ret_if_zero(key, 0)
                records = self.python("PyTuple_GetItem", owner, table)
                found = self.python("PyDict_GetItem", records, key)
                self.python("Py_DecRef", key)
                return found

            def replay(record: I64) -> I64:
                return self.call("replay", record, form + (form[0] + 1) * WORD, arrays, call)

            key = self.call("key", args, kwargs, form, arrays)
            has_fingerprint = key.equals(self.external("None")).equals(0)
            with self.when(record := look_up(_EXACT, key)):
                result = replay(record)
                with self.when(result.equals(_DECLINED).equals(0)):
                    self.ret(result)
            with self.when(has_fingerprint):
                records = look_up(_GENERAL, self.new_bytes(form, form[0] + 1))
                with self.when(records):
                    self.python("Py_IncRef", records)
                    with self.loop(self.python("PyTuple_Size", records)) as number:
                        result = replay(self.python("PyTuple_GetItem", records, number))
                        with self.when(result.equals(_DECLINED).equals(0)):
                            self.python("Py_DecRef", records)
                            self.ret(result)
                    self.python("Py_DecRef", records)
            slow = self.python("PyTuple_GetItem", owner, _SLOW)
            self.ret(self.python("PyObject_Call", slow, args, kwargs))
