// Converts between checkpoints and the files of HierarchicalKV, TensorFlow Recommenders Addons
// (TFRA) and DynamicEmb: see docs/command.md. Depend on //:peers.
//
// These calls need no table and no GPU, and block until the files are written. Their memory does
// not grow with the files. They throw InvalidArgument for a bad option, and CheckpointError, which
// names the file, for one that cannot be read or written, is too short, has another dim, or is in a
// format with a header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "emberkv/checkpoint_options.h"

namespace emberkv {

/// Describes one table to import. The files are bare arrays, and do not record these settings.
struct ImportOptions {
  /// How many elements each row has. Required.
  std::size_t dim = 0;

  /// The type of those elements. It must not be kOpaque, and must be kFloat32 for DynamicEmb and
  /// for TFRA with slots.
  ElementType element_type = ElementType::kFloat32;

  /// What the scores mean. By default what a DynamicEmb dump records, and else kLru.
  std::optional<Policy> policy = {};

  /// The table's capacity, which is raised to the number of keys if that is more. If neither it nor
  /// max_capacity is given, the table starts full, and grows to 16 times its keys, or to 2^24 if
  /// that is more, before it evicts any.
  std::size_t capacity = 0;

  /// If set, the result is a checkpoint of an Embeddings. Leave it unset for DynamicEmb, whose dump
  /// records its own. For TFRA, give the settings that TensorFlow had: the import translates them.
  std::optional<Optimizer> optimizer = {};

  /// The table's name in the checkpoint and, for DynamicEmb, in the dump.
  std::string name = {};

  /// Optional. Reports the bytes read, and may cancel the import.
  OnProgress progress = nullptr;

  /// If not 0, the table grows to this before it evicts anything. It must not be below the
  /// capacity.
  std::size_t max_capacity = 0;
};

/// The paths of the three files that HierarchicalKV's LocalKVFile reads and writes.
struct HkvFiles {
  std::string keys;    ///< 8 bytes for each key.
  std::string values;  ///< A row for each key, in the same order.
  std::string scores;  ///< A score for each key. An import may leave this path empty.
};

/// The TFRA variables to import. A variable NAME has the files NAME_mht_1of1_rank0_size1-keys and
/// -values for each shard, or else NAME-keys and NAME-values. It has no scores.
struct TfraVariables {
  /// The variable that holds the rows.
  std::string embeddings;

  /// The variables that hold the state of ImportOptions::optimizer, in this order: Adagrad's
  /// accumulator; Adam's m and v; or FTRL's accumulator and linear. They are joined by key, and a
  /// key that a slot lacks starts afresh in it. Slots over 64 MiB are joined through temporary
  /// files beside the checkpoint, which take about as much room as the dump.
  std::vector<std::string> slots = {};

  /// How many steps Adam has taken. It is required with Adam's slots, for the bias correction.
  std::uint64_t steps = 0;
};

// Each import writes a checkpoint to the folder `path`, as save() does, and returns its
// description. If a key repeats, its last row counts. Scores keep their order, and under LRU a key
// that is used later is hotter than them all. If the scores are times, expire() counts the keys as
// used at the import. Without scores, all keys start equally cold.

/// Imports one HierarchicalKV table. `score_bytes` is the size of a score in its file: 8, or 4 in
/// some tables with custom scores. Any other size throws InvalidArgument.
CheckpointInfo import_hkv(const HkvFiles& files, const std::string& path,
                          const ImportOptions& options, std::size_t score_bytes = sizeof(Score));

/// Imports one TFRA variable, from all of its shards. Throws InvalidArgument if there are slots and
/// their number does not suit options.optimizer, or if that is Adagrad with a weight decay. Throws
/// CheckpointError if a slot's values show that the order or initial_accumulator is wrong.
///
/// Give options.optimizer TensorFlow's values. Unlike the command, this call fills in none of
/// Keras's defaults.
/// - Ftrl gets twice the l2, which is the same penalty. It has no l2_shrinkage, and the power of
///   its rate is -0.5.
/// - Adam becomes AdamW if it has a weight decay. AdamW adds eps after the bias correction, where
///   Keras adds it before. The Adam of tf.compat.v1 has an eps of 1e-8.
/// - Adagrad adds eps outside the root, as Keras's legacy optimizer does.
CheckpointInfo import_tfra(const TfraVariables& variables, const std::string& path,
                           const ImportOptions& options);

/// Imports from the DynamicEmb dump in `folder` the tables that `tables` names, in that order. Each
/// reports its own progress. Throws CheckpointError for a dump of several ranks under the dist_type
/// "continuous", whose keys are not the ids.
///
/// A table NAME has the files NAME_emb_keys.rank_0.world_size_1 and the like, and
/// NAME_opt_args.json. Its optimizer comes with its state, rate and count of steps. Adam becomes
/// AdamW if it has a weight decay, and otherwise Adam with eps_after_correction. Of two columns of
/// scores, the counts are kept. Admission counters and gradient clipping are not imported.
CheckpointInfo import_dynamicemb(const std::string& folder, const std::string& path,
                                 const std::vector<ImportOptions>& tables);

/// The settings of export_hkv().
struct ExportOptions {
  /// The name of the table, if the checkpoint has several.
  std::optional<std::string> table = {};

  /// Optional. Reports the bytes read, and may cancel the export.
  OnProgress progress = nullptr;
};

/// What export_hkv() wrote.
struct Exported {
  /// How many keys the files have.
  std::uint64_t keys = 0;

  /// How many of them are from -4 to -1, which HierarchicalKV reserves by default and will not
  /// load.
  std::uint64_t reserved_keys = 0;
};

/// Writes the keys, rows and scores of the full checkpoint at `path` to `files`, replacing any that
/// exist. The files get their names only once all three are complete, the keys last, so a keys file
/// is never beside short or older ones. Throws InvalidArgument unless `files` has three different
/// paths.
Exported export_hkv(const std::string& path, const HkvFiles& files,
                    const ExportOptions& options = {});

}  // namespace emberkv
