"""The named tuples of kernel arguments match the structs in kernel_src, in field names, types and order."""

import re
import struct
import typing

import pytest

from jitgemm.backends.amd.arguments import SCALE_FORMAT_CODES, AmdIntegers, Int32, ScaleAccess
from jitgemm.backends.hopper.arguments import HopperIntegers, HopperTensorMaps, OperandMaps, StoreMode
from jitgemm.backends.hopper.moe import HopperMoeIntegers
from jitgemm.bench.bandwidth_baseline import ReadOnlyIntegers, ReadOnlyOperands
from jitgemm.compiler.source import KERNEL_SRC, render_source
from jitgemm.problem import arguments, copies, moe_arguments, quantizers
from jitgemm.problem.arguments import GemmIntegers, GemmOperands, flatten_integers
from jitgemm.problem.gemm import Quantization
from jitgemm.problem.kernel import KernelSpec, TensorMap
from jitgemm.problem.moe import Activation, Projection


def read_source(path):
    return re.sub(r"//.*", "", (KERNEL_SRC / path).read_text(encoding="utf-8"))


def parse_struct(source, struct_name):
    """Return (name, type) for each field in memory order. Fields of nested structs have dotted names."""
    base_name, body = re.search(rf"^struct {struct_name}(?: : (\w+))? {{(.*?)^}};", source, re.M | re.S).groups()
    fields = parse_struct(source, base_name) if base_name else []
    while body != (body := re.sub(r"{[^{}]*}", "@", body)):  # function bodies, from the innermost block
        pass
    body = re.sub(r"(template <.*>\s*)?(static )?DEVICE [^@]*@|private:", "", body)
    body = re.sub(r"(\*?)\s*(\w+)\[2\]", r"\1 \2_0, \1\2_1", body)
    for declaration in filter(None, map(str.strip, body.split(";"))):
        type_name, declarators = re.fullmatch(r"(?:const )?(\w+)(.+)", declaration, re.S).groups()
        for declarator in declarators.split(","):
            field_name = re.fullmatch(r"[\s*]*(\w+)", declarator)[1]
            if "*" in declarator:
                fields.append((field_name, "pointer"))
            elif type_name in ("float", "i64", "TensorMap"):
                fields.append((field_name, type_name))
            elif type_name in ("int", "u32"):
                fields.append((field_name, "32 bits"))
            else:
                fields += qualify_fields(field_name, parse_struct(source, type_name))
    return fields


def qualify_fields(parent_name, fields):
    """`Gemm` is a base class on AMD and a member on Hopper, so its fields are compared without a prefix."""
    return fields if parent_name == "gemm" else [(f"{parent_name}.{name}", type_name) for name, type_name in fields]


def list_tuple_fields(tuple_type):
    fields = []
    for name, field_type in tuple_type.__annotations__.items():
        if field_type in (int, TensorMap):
            fields.append((name, "i64" if field_type is int else "TensorMap"))
        elif field_type is Int32:
            fields.append((name, "32 bits"))
        elif field_type == tuple[int, ...]:  # one per projection
            fields += [(f"{name}_0", "i64"), (f"{name}_1", "i64")]
        else:
            fields += qualify_fields(name, list_tuple_fields(field_type))
    return fields


def list_operand_fields(operands_type):
    type_names = {"N": "pointer", "f": "float"}
    format_codes = arguments.make_operand_struct(operands_type).format
    return [(name, type_names[code]) for name, code in zip(operands_type._fields, format_codes, strict=True)]


def parse_enum(path, enum_name):
    body = re.search(rf"enum {enum_name} {{(.*?)}}", read_source(path), re.S)[1]
    assert "=" not in body
    return {name: value for value, name in enumerate(re.findall(r"\w+", body))}


@pytest.mark.parametrize(
    ("path", "struct_name", "operands_type", "constant_types"),
    [
        ("gemm.h", "Gemm", GemmOperands, [GemmIntegers]),
        ("amd/arguments.h", "Arguments", GemmOperands, [AmdIntegers]),
        ("hopper/layout.h", "Arguments", GemmOperands, [HopperIntegers, HopperTensorMaps]),
        (
            "quantize.cpp",
            "Arguments",
            quantizers.QuantizeOperands,
            [quantizers.CommonIntegers, quantizers.QuantizeIntegers],
        ),
        (
            "quantize_transposed.cpp",
            "Arguments",
            quantizers.QuantizeOperands,
            [quantizers.CommonIntegers, quantizers.TransposedIntegers],
        ),
        ("copy.cpp", "Arguments", copies.CopyOperands, [copies.CopyIntegers]),
        ("read_only.cpp", "Arguments", ReadOnlyOperands, [ReadOnlyIntegers]),
    ],
)
def test_argument_tuples_match_struct_fields(path, struct_name, operands_type, constant_types):
    fields = list_operand_fields(operands_type)
    for tuple_type in constant_types:
        fields += list_tuple_fields(tuple_type)

    assert fields == parse_struct(
        read_source("gemm.h") + read_source("quantize_scales.h") + read_source(path), struct_name
    )
    # ArgumentBuffer writes the int64 fields directly after the operands, without padding.
    assert arguments.make_operand_struct(operands_type).size % struct.calcsize("q") == 0


@pytest.mark.parametrize(
    ("path", "enum_name", "codes"),
    [
        ("gemm.h", "Mode", arguments.MODE_CODES),
        ("portable.h", "FloatType", arguments.FLOAT_CODES),
        ("hopper/layout.h", "StoreMode", StoreMode.__members__),
        ("hopper/layout.h", "Quantization", Quantization.__members__),
        ("amd/arguments.h", "ScaleFormat", {f"scale_format_{key}": code for key, code in SCALE_FORMAT_CODES.items()}),
        ("amd/arguments.h", "ScaleAccess", ScaleAccess.__members__),
        ("amd/fused_quantizer.h", "Quantization", Quantization.__members__),
        ("moe/arguments.h", "Projection", Projection.__members__),
        ("quantize_scales.h", "Pass", quantizers.Pass.__members__),
        ("copy.cpp", "CopyOperation", copies.CopyOperation.__members__),
    ],
)
def test_argument_codes_match_enum_values(path, enum_name, codes):
    assert {name.upper(): value for name, value in codes.items()} == parse_enum(path, enum_name)


@pytest.mark.parametrize(
    ("path", "struct_name", "integers_type"),
    [
        ("moe/arguments.h", "MoeGemm", moe_arguments.MoeGemmIntegers),
        ("moe/route.cpp", "Arguments", moe_arguments.RouteIntegers),
        ("moe/activate.cpp", "Arguments", moe_arguments.ActivateIntegers),
        ("moe/combine.cpp", "Arguments", moe_arguments.CombineIntegers),
        ("hopper/moe_layout.h", "Arguments", HopperMoeIntegers),
    ],
)
def test_moe_argument_tuples_match_struct_fields(path, struct_name, integers_type):
    """The operands are compared by type, because the struct has an array for each pair of them."""
    source = re.sub(r"//.*", "", render_source(KernelSpec("sm90", "kernel", path)))
    fields = [field for field in parse_struct(source, struct_name) if field[1] != "TensorMap"]
    operand_types = [type_name for _, type_name in list_operand_fields(moe_arguments.MoeOperands)]
    assert [type_name for _, type_name in fields[: len(operand_types)]] == operand_types
    assert fields[len(operand_types) :] == list_tuple_fields(integers_type)


def test_activation_names_match_enum_order():
    enum_names = [name.replace("_", "") for name in parse_enum("moe/activation.h", "Activation")]
    assert enum_names == [name.replace("_", "").upper() for name in typing.get_args(Activation)]


def test_flatten_integers_preserves_field_order():
    assert flatten_integers(((1, 2, (3, 4)), 5, (6,))) == (1, 2, 3, 4, 5, 6)


def test_flatten_maps_preserves_field_order():
    maps = tuple(TensorMap(index, 1, (), (), (), 0) for index in range(5))
    assert HopperTensorMaps(OperandMaps(*maps[:2]), OperandMaps(*maps[2:4]), maps[4]).flatten_maps() == maps
