"""Generates the dispatcher. Its code holds no address of this process, so it can be cached."""

from __future__ import annotations

from kachel.dialect.context import parse
from kachel.lowering.codegen.frame import Slot
from kachel.runtime.call import abi
from kachel.runtime.call.abi import MAX_SLOTS, ArrayField, DtypeField, Header, Pointer
from kachel.runtime.jit.builder import I64, WORD, Operand
from kachel.runtime.jit.code import Build
from kachel.runtime.jit.interrupts import SignalBuilder

_NEW = 65  # Py_tp_new
_DECLINED = 1
_MAX_WORDS = 512
_LONGEST_ITEM = 3 + 2 * 64
"""The words that describe an array with all the axes that NumPy allows."""
_LOCATED = ("fingerprint", "template_key", "enter", "run", "poll", "join", "table")


def _append(items: I64, item: Operand) -> None:
    """A list is its length, then its items."""
    length = items[0] + 1
    items[0] = length
    items[length] = item


class DispatcherBuilder(SignalBuilder):
    def build(self) -> Build[list[str]]:
        """The metadata names the addresses that `abi.address_of` must fill `table` with."""
        self.define_run()
        self.define_poll()
        self.define_join()
        self.define_describe()
        self.define_key()
        self.define_result()
        self.define_launch()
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

    def define_describe(self) -> None:
        """Append an argument's fingerprint to `words`, and its arrays to `arrays`.

        It returns 0 if there is none. With `exact` 0, it leaves out shapes, strides and numbers.
        """
        with self.function("describe", 4) as (item, words, arrays, exact):
            scratch = self.stack(1)
            self.ret_if_zero(words[0] < _MAX_WORDS - _LONGEST_ITEM, 0)
            kind = item.field(abi.TYPE)
            is_compared_by_address = item.equals(self.external("None"))
            for name in ("str", "bool"):
                is_compared_by_address |= kind.equals(self.external(name))
            with self.when(is_compared_by_address):
                _append(words, item)
                self.ret(1)
            _append(words, kind)
            with self.when(kind.equals(self.external("ndarray"))):
                _append(arrays, item)
                self.describe_array(item, words, exact)
                self.ret(1)
            with self.when(kind.equals(self.external("tuple"))):
                length = self.python("PyTuple_Size", item)
                _append(words, length)
                with self.loop(length) as position:
                    inner = self.python("PyTuple_GetItem", item, position)
                    self.ret_if_zero(self.call("describe", inner, words, arrays, exact), 0)
                self.ret(1)
            with self.when(kind.equals(self.external("int"))):
                _append(words, self.python("PyLong_AsLongLongAndOverflow", item, scratch) * exact)
                self.ret(scratch.field(0, 32).equals(0))
            for number, bits in abi.NUMBER_BITS.items():
                with self.when(kind.equals(self.external(number.__name__))):
                    _append(words, item.field(abi.NUMBER, bits) * exact)
                    self.ret(1)
            self.ret(0)

    def describe_array(self, array: I64, words: I64, exact: I64) -> None:
        dtype, rank = array.field(ArrayField.DTYPE), array.field(ArrayField.RANK, 32)
        flags = array.field(ArrayField.FLAGS, 32) & (abi.ALIGNED | abi.WRITEABLE)
        kind, order = dtype.field(DtypeField.NUMBER, 32), dtype.field(DtypeField.BYTE_ORDER, 8)
        _append(words, kind * 2**32 | order * 2**16 | flags | rank)
        with self.loop(rank * exact) as axis:
            _append(words, array.field(ArrayField.SHAPE)[axis])
            _append(words, array.field(ArrayField.STRIDES)[axis])

    def define_key(self) -> None:
        """The fingerprint of `args` and `kwargs` as new bytes, None, or null after an error."""
        with self.function("key", 4) as (args, kwargs, arrays, exact):
            words, cursor = self.new_list(_MAX_WORDS), self.stack(3)
            _append(words, self.external("epoch")[0])

            def describe(item: I64) -> None:
                with self.when(self.call("describe", item, words, arrays, exact).equals(0)):
                    self.ret_object(self.external("None"))

            describe(args)
            cursor[0] = 0
            with self.when(kwargs), self.loop(self.python("PyDict_Size", kwargs)):
                self.python("PyDict_Next", kwargs, cursor, cursor + WORD, cursor + 2 * WORD)
                describe(cursor[1])
                describe(cursor[2])
            self.ret(self.python("PyBytes_FromStringAndSize", words + WORD, words[0] * WORD))

    def define_launch(self) -> None:
        """Replay a record's call on `arrays`: a new result, `_DECLINED`, or null after an error.

        The objects that it allocates are added to `owned`.
        """
        with self.function("launch", 3) as (record, arrays, owned):
            frame, placed = self.stack(MAX_SLOTS), self.stack(MAX_SLOTS)
            with self.when(record[Header.AWAITS_TORCH]):
                modules, name = self.external("modules"), self.external("torch")
                with self.when(self.python("PyDict_GetItem", modules, name)):
                    self.ret(_DECLINED)
            template = record + len(Header) * WORD
            with self.loop(record[Header.SLOTS]) as slot:
                frame[slot] = template[slot]

            def pointer(number: I64) -> I64:
                return template + (record[Header.SLOTS] + number * len(Pointer)) * WORD

            with self.loop(record[Header.POINTERS]) as number:
                row = pointer(number)
                allocator = row[Pointer.ALLOCATOR]
                with self.when(allocator):
                    placed[number] = array = self.python("PyObject_CallNoArgs", allocator)
                    self.ret_if_zero(array, 0)
                    _append(owned, array)
                with self.when(allocator.equals(0)):
                    placed[number] = arrays[row[Pointer.POSITION] + 1]
                frame[row[Pointer.SLOT]] = placed[number].field(ArrayField.DATA)

            def extent(number: I64) -> tuple[I64, I64]:
                row = pointer(number)
                start = frame[row[Pointer.SLOT]]
                return start, start + row[Pointer.SPAN]

            with self.loop(record[Header.OUTPUTS]) as output:
                start, stop = extent(output)
                with self.loop(record[Header.POINTERS]) as other:
                    other_start, other_stop = extent(other)
                    with self.when((output < other) & (start < other_stop) & (other_start < stop)):
                        self.ret(_DECLINED)

            self.call("run", record[Header.KERNEL], frame, record[Header.KEEPS_GIL])
            with self.when(frame[Slot.FAULT]):
                with self.when(self.python("PyErr_Occurred")):  # A signal's handler raised it.
                    self.ret(0)
                self.ret(_DECLINED)
            with self.when(record[Header.RESULT_TYPE]):
                self.ret_tuple(record[Header.RESULT_TYPE], placed, record[Header.OUTPUTS], owned)
            self.ret(self.call("result", placed[0]))

    def define_result(self) -> None:
        """A new reference to an array, or to its one number if it has no axes."""
        with self.function("result", 1) as (array,):
            with self.when(array.field(ArrayField.RANK, 32)):
                self.ret_object(array)
            self.ret(self.python("PyObject_GetItem", array, self.external("()")))

    def ret_tuple(self, kind: I64, arrays: I64, count: I64, owned: I64) -> None:
        """As `tuple.__new__(kind, results)` does."""

        def new_tuple(length: Operand) -> I64:
            items = self.python("PyTuple_New", length)
            self.ret_if_zero(items, 0)
            return items

        _append(owned, arguments := new_tuple(1))
        self.python("PyTuple_SetItem", arguments, 0, results := new_tuple(count))
        with self.loop(count) as number:
            self.ret_if_zero(result := self.call("result", arrays[number]), 0)
            self.python("PyTuple_SetItem", results, number, result)
        construct = self.python("PyType_GetSlot", self.external("tuple"), _NEW)
        self.ret(self.call(construct, kind, arguments, 0))

    def define_fingerprint(self) -> None:
        for name, exact in (("fingerprint", 1), ("template_key", 0)):
            with self.function(name, 3) as (_, args, kwargs):
                self.ret(self.call("key", args, kwargs, self.new_list(_MAX_WORDS), exact))

    def define_enter(self) -> None:
        with self.function("enter", 3) as (owner, args, kwargs):
            arrays, owned = self.new_list(_MAX_WORDS), self.new_list(MAX_SLOTS)
            key = self.call("key", args, kwargs, arrays, 1)
            self.ret_if_zero(key, 0)
            record = self.python("PyDict_GetItem", self.python("PyTuple_GetItem", owner, 0), key)
            self.python("Py_DecRef", key)
            with self.when(record):
                self.python("Py_IncRef", record)  # Another thread may drop it from the records.
                _append(owned, record)
                words = self.python("PyBytes_AsString", self.python("PyTuple_GetItem", record, 0))
                result = self.call("launch", words, arrays, owned)
                with self.loop(owned[0]) as position:
                    self.python("Py_DecRef", owned[position + 1])
                with self.when(result.equals(_DECLINED).equals(0)):
                    self.ret(result)
            slow = self.python("PyTuple_GetItem", owner, 1)
            self.ret(self.python("PyObject_Call", slow, args, kwargs))
