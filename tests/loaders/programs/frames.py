"""A polars frame with a column of each kind."""

import polars as pl


def polars_frame():
    n = pl.int_range(40_000, eager=True)
    text = pl.format("a row of text, number {}", n)
    return pl.select(
        sorted=n.sort(),
        chunks=pl.concat([n[:9], n[9:]], rechunk=False),
        nulls=pl.when(n % 3 == 0).then(n / 2),
        text=text,
        sliced=pl.int_range(400_000, eager=True).cast(pl.String)[5:40_005],
        flags=n % 2 == 0,
        moment=n.cast(pl.Datetime("ms", "Europe/Paris")),
        lists=pl.concat_list(n, n),
        record=pl.struct(a=n, b=text),
        category=(n % 5).cast(pl.String).cast(pl.Categorical),
        choice=(n % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
        wide=n.cast(pl.Int128),
    )
