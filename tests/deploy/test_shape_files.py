import re

import pytest

from jitgemm.deploy import shape_files
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.problem.shapes import Shape

EXPECTED_SHAPES = [Shape(16, 1280, 8192), Shape(None, 576, 7168)]


@pytest.fixture
def parse_shapes(tmp_path):
    def write_and_read_shapes(content, **defaults):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes(path, **defaults)

    return write_and_read_shapes


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n16,1280,8192\n,576,7168\n",
        "M,N,K\n16, 1280, 8192\n, 576, 7168",
        "cu_num,K,us,N,M\n304,8192,1.5,1280,16\n80,8192,2.5,1280,16\n304,7168,9.1,576,\n",
        "\ufeffm;n;k\r\n16;1280;8192\r\n;576;7168\r\n;;\r\n",
        "M\tN\tK\r16\t1280\t8192\r\t576\t7168\r",
        'sep=,\nM N K of our model,,\n\n"M","N","K"\n"16","1,280","8,192"\n\n"","576","7,168"\n',
        "M;N;K\n16,0;1.280;8 192\n;576,00;7\u00a0168\n",
        ",M,N,K,\n0,16.0,1280,8192,\n1,,576,7168,\n",
        "# prefill\nM N K\n16  1280  8192\n# any M\nN K\n576 7168\n",
        "```csv\nlayer,M,N,K\nqkv,16,1280,8192\nkv_a,,576,7168\nTotal,16,1856,15360\n```\n",
        "layer,M,N,K\n#1,16,1280,8192\n#REF!,,576,7168\n# old, unused\n",
        "M,N,K\n########\n16,1280,8192\n#1,64,64\n,576,7168\n",
        "M,N,K\n16,1280,8192\n\ufeffN,K\n576,7168\n",
        "# M,N,K\n1.600e+01,1.280e+03,8.192e+03\n,5.76E+02,7.168000000000000000e+03\n",
        "M,N,K,model_dim\n16,1280,8192,8192\n,576,7168,7168\n",
        "M,N,K\n16,1280,8192\nK,N\n7168,576\n",
        'layer,M,N,K\n"première\ncouche",16,1280,8192\nb,,576,7168\n'.encode("cp1252"),
    ],
)
def test_read_shapes_accepts_csv_dialects(parse_shapes, content):
    assert parse_shapes(content) == EXPECTED_SHAPES


@pytest.mark.parametrize("label", ["sum", "Total", "subtotal:", "#2 down", "# old", "#", "```"])
def test_read_shapes_uses_row_with_valid_sizes_for_any_label(parse_shapes, label):
    assert parse_shapes(f"name,M,N,K\nqkv,16,1280,8192\n{label},,576,7168\n") == EXPECTED_SHAPES


def test_read_shapes_does_not_parse_data_row_as_header(parse_shapes):
    assert parse_shapes("projection,transpose,M,N,K\nk,N,16,1280,8192\nv,N,,576,7168\n") == EXPECTED_SHAPES


def test_read_shapes_reports_skipped_column_totals(parse_shapes, caplog):
    rows = "a,16,1280,8192\nb,,576,7168\nSubtotal,16,1856,15360\n"
    assert parse_shapes(f"name,M,N,K\n{rows}{rows}Total,32,3712,30720\n") == EXPECTED_SHAPES
    assert re.findall(r"line (\d+): skipped the total", caplog.text) == ["4", "7", "8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("16,1280,8192\nM,N,K\n1,64,64\n", "line 1: .*precedes the header"),
        ('N,K,note\n64,64,"unclosed\n128,64,\n', "line 3: .*quoted cell that begins on line 2"),
        ('N,K,note\n64,64,"\n128,64,"\n', "line 3: .*quoted cell that begins on line 2"),
        ('name,N,K\n",64,64\n",128,64\n', "line 2: .*quoted cell that begins on line 2"),
        ("name,N,K,scales\nsum,64,64,column\n", "line 2: scales is 'column'"),
    ],
)
def test_read_shapes_rejects_file_instead_of_dropping_row(parse_shapes, content, message):
    with pytest.raises(ValueError, match=message):
        parse_shapes(content)


@pytest.mark.parametrize(
    ("quant_type", "expected_scales"),
    [("per_Token", "row"), ("per_Tensor", "tensor"), ("per_1x128", "block"), ("No", "tensor,row")],
)
@pytest.mark.parametrize(("use_g1u1", "expected_n"), [("1", 1280), ("True", 1280), ("0", 640)])
def test_read_shapes_expands_moe_row_to_two_grouped_gemms(
    parse_shapes, quant_type, expected_scales, use_g1u1, expected_n
):
    header = "cu_num,token,model_dim,inter_dim,expert,topk,q_type,use_g1u1,us"
    assert parse_shapes(
        f"{header}\n304,24,2560,640,64,6,QuantType.{quant_type},{use_g1u1},9.5\n", scales="tensor,row"
    ) == [
        Shape(144, expected_n, 2560, expected_scales, "grouped", 64),
        Shape(144, 2560, 640, expected_scales, "grouped", 64),
    ]


def test_read_shapes_reads_moe_table_after_gemm_table(parse_shapes):
    assert parse_shapes("N;K\n64;64\nModel Dim;Inter_Dim;Expert\n512;128;8\n") == [
        Shape(None, 64, 64),
        Shape(None, 256, 512, mode="grouped", groups=8),
        Shape(None, 512, 128, mode="grouped", groups=8),
    ]


@pytest.mark.parametrize(("row", "message"), [("1,512,128,,2", "EXPERT is missing"), ("1,512,128,8,x", "TOPK is 'x'")])
def test_read_shapes_names_invalid_moe_column(parse_shapes, row, message):
    with pytest.raises(ValueError, match=f"line 2: {message}"):
        parse_shapes(f"token,model_dim,inter_dim,expert,topk\n{row}\n")


def test_read_shapes_prefers_scales_column_to_default(parse_shapes):
    shapes = parse_shapes("N,K,Scales\n256,512,Row\n256,1024,\n", scales="block")
    assert [(shape.k, shape.scales) for shape in shapes] == [(512, "row"), (1024, "block")]


def test_read_shapes_treats_b_column_as_batched(parse_shapes):
    assert parse_shapes("B,M,N,K\n16, 1, 1280, 8192\n") == [Shape(1, 1280, 8192, mode="batched", groups=16)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,abc,64", "N is 'abc'"),
        ("1,64,12.5", "K is '12.5'"),
        ("#REF!,64,64", "M is '#ref!'"),
        ("#N/A,64,64", "M is '#n/a'"),
        ("-1,64,64", "M is '-1'"),
        ("1,0,64", "N is 0"),
        ("64,64", "K is missing"),
        ("1,1.000,64", "may be 1 or 1000"),
        ("1,1.05E+06,64", "may be rounded"),
        ("1,4,096,4,096", "5 values for 4 columns"),
        ("1,64,99999999", "jitgemm's limit"),
        ("1,64,64,column", "scales is 'column'"),
    ],
)
def test_read_shapes_reports_line_and_cause_of_invalid_row(parse_shapes, row, cause):
    with pytest.raises(ValueError, match=rf"shapes\.csv, line 5: .*{cause}"):
        parse_shapes(f"Our shapes\nM,N,K,scales\n1,64,64\n\n{row}\n1,64,64\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header row"),
        ("16,1280,8192\n", "no header row"),
        ("M,N,K\n1,2,3\n".encode("utf-16"), "saved as UTF-8"),
        ("M,N,K\n", "no shapes"),
        ("N,K,N\n1,2,3\n", "N appears twice"),
        ("N,K,groups\n64,64,8\n", "8 groups need the mode"),
        ("N,K,out_dtype\n64,64,int8\n", "out_dtype is 'int8'"),
    ],
)
def test_read_shapes_reports_cause_of_unusable_file(parse_shapes, content, cause):
    with pytest.raises(ValueError, match=cause):
        parse_shapes(content)


def test_read_shapes_rejects_oversized_file(parse_shapes, monkeypatch):
    monkeypatch.setattr(shape_files, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="exceeds the limit"):
        parse_shapes("N,K\n" + "64,64\n" * 50)
