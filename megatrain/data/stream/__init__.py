"""The order of the data, and a place in it that any number of ranks can go on from.

The words that this package uses:

- A *part* is a file or a dataset's shard, and an *item* is one of its records before it is parsed.
- A *unit* is a range of a part that is read in order: a block of lines, a row group or a whole archive.
  Each epoch permutes the units.
- A *window* is a shuffle buffer. It is filled from a group of units and emptied whole, so a few integers
  find it again.
- A *lane* is a logical shard of the stream. Pretraining packs row `g` from lane `g mod lanes`, and the ranks
  divide the lanes. The other stages have one.
- A *team* is the lanes that share windows. Each team reads other units, so a rank opens few files.
"""
