from io import StringIO

from rich.console import Console

from warpvane.reports.table import print_table


def printed(width, *table):
    console = Console(file=StringIO(), width=width)
    print_table(console, *table)
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def test_columns_line_up_under_wide_letters_and_a_short_row():
    assert printed(
        80, ["Team", ">Total", "Note"], [["研究", "$1.00", "a\x1b[2J"], ["2 more"]], ["All", "$10.00"]
    ) == [
        "Team     Total  Note",
        "─────────────────────",
        "研究     $1.00  a\ufffd[2J",
        "2 more",
        "All     $10.00",
    ]


def test_in_a_narrow_terminal_names_fold_and_figures_stay_whole():
    assert printed(12, ["Workload", ">Total"], [["research/pretrain", "$12,769.28"]])[2:] == [
        "research/p  $12,769.28",
        "retrain",
    ]
