// Writes the ntuple_*.root files with ROOT itself: root -l -b -q ntuples.C
#include <ROOT/RField.hxx>
#include <ROOT/RNTupleModel.hxx>
#include <ROOT/RNTupleReader.hxx>
#include <ROOT/RNTupleWriter.hxx>

#include <bitset>
#include <optional>
#include <variant>

using namespace ROOT;
using Column = ENTupleColumnType;
const std::vector<std::string> FLOATS = {"half", "truncated", "quantised"};
const std::vector<std::string> DOUBLES = {"d_half", "d_single", "d_truncated", "d_quantised", "d_changing"};

template <class T, class Setting> void add(RNTupleModel& model, const char* name, Setting set) {
  auto field = std::make_unique<RField<T>>(name);
  set(*field);
  model.AddField(std::move(field));
}

// Each file has the same 240 rows, in three clusters and two groups. Some fields are added at row 100.
void write(const char* name, int compression, int key_limit, bool checksums) {
  auto model = RNTupleModel::Create();
  add<float>(*model, "half", [](auto& f) { f.SetHalfPrecision(); });
  add<float>(*model, "truncated", [](auto& f) { f.SetTruncated(11); });
  add<float>(*model, "quantised", [](auto& f) { f.SetQuantized(5, {-3., 500.}); });
  add<double>(*model, "d_half", [](auto& f) { f.SetHalfPrecision(); });
  add<double>(*model, "d_single", [](auto& f) { f.SetDouble32(); });
  add<double>(*model, "d_truncated", [](auto& f) { f.SetTruncated(31); });
  add<double>(*model, "d_quantised", [](auto& f) { f.SetQuantized(32, {-3., 500.}); });
  add<double>(*model, "d_changing", [](auto& f) {
    f.SetColumnRepresentatives({{Column::kReal16}, {Column::kSplitReal64}, {Column::kReal32}});
  });
  add<int>(*model, "row", [](auto& f) { f.SetColumnRepresentatives({{Column::kInt32}, {Column::kSplitInt32}}); });
  add<std::string>(*model, "word", [](auto& f) {
    f.SetColumnRepresentatives({{Column::kIndex32, Column::kChar}, {Column::kSplitIndex64, Column::kChar}});
  });
  auto character = model->MakeField<char>("character");
  auto bits = model->MakeField<std::bitset<3>>("bits");
  auto maybe = model->MakeField<std::optional<std::vector<int>>>("maybe");
  auto either = model->MakeField<std::variant<int, std::vector<std::string>>>("either");
  auto items = model->MakeField<std::vector<std::pair<int, float>>>("items");
  model->MakeField<std::optional<std::optional<int>>>("doubtful");
  model->AddField(std::make_unique<RStreamerField>("object", "TNamed"));
  model->AddProjectedField(std::make_unique<RField<RNTupleCardinality<std::uint32_t>>>("count"),
                           [](const std::string&) { return "items"; });
  model->AddProjectedField(std::make_unique<RField<RVec<int>>>("firsts"),
                           [](const std::string& name) { return name == "firsts" ? "items" : "items._0._0"; });
  RNTupleWriteOptions options;
  options.SetCompression(compression), options.SetEnablePageChecksums(checksums);
  if (key_limit) Internal::RNTupleWriteOptionsManip::SetMaxKeySize(options, key_limit);
  else options.SetInitialUnzippedPageSize(64), options.SetMaxUnzippedPageSize(256);
  auto writer = RNTupleWriter::Recreate(std::move(model), "t", name, options);
  auto& entry = writer->GetModel().GetDefaultEntry();
  std::shared_ptr<std::vector<std::array<int, 2>>> late_lists;
  std::shared_ptr<std::array<float, 2>> late_array;
  std::shared_ptr<std::variant<int, std::string>> late_either;
  for (int i = 0; i < 240; ++i) {
    if (i == 100) {
      auto updater = writer->CreateModelUpdater();
      updater->BeginUpdate();
      late_lists = updater->MakeField<std::vector<std::array<int, 2>>>("late_lists");
      late_array = updater->MakeField<std::array<float, 2>>("late_array");
      late_either = updater->MakeField<std::variant<int, std::string>>("late_either");
      updater->CommitUpdate();
    }
    for (auto& field : FLOATS) *entry.GetPtr<float>(field) = i * 1.37;
    for (auto& field : DOUBLES) *entry.GetPtr<double>(field) = i * 1.37;
    *entry.GetPtr<int>("row") = -i, *entry.GetPtr<std::string>("word") = std::string(i % 5, 'a');
    *character = i - 120, *bits = i, items->assign(i % 3, {i, -i});
    if (i % 3) *maybe = std::vector<int>(i % 4, i);
    else maybe->reset();
    if (i % 2) *either = i;
    else *either = std::vector<std::string>{"w", std::to_string(i)};
    if (late_lists) {
      late_lists->assign(i % 3, {i, -i}), *late_array = {1.f * i, 2};
      if (i % 2) *late_either = i;
      else *late_either = std::to_string(i);
    }
    writer->Fill();
    if (i % 80 != 79) continue;
    writer->CommitCluster(i == 159);
    for (auto field : {"d_changing", "row", "word"}) {
      auto& changing = const_cast<RFieldBase&>(writer->GetModel().GetConstField(field));
      const auto next = (i / 80 + 1) % changing.GetColumnRepresentatives().size();
      Internal::RFieldRepresentationModifier::SetPrimaryColumnRepresentation(changing, next);
    }
  }
}

// What ROOT reads back of the reduced numbers, as doubles.
void write_expected(const char* from, const char* name) {
  auto reader = RNTupleReader::Open("t", from);
  auto model = RNTupleModel::Create();
  for (auto& names : {FLOATS, DOUBLES})
    for (auto& field : names) model->MakeField<double>(field);
  auto writer = RNTupleWriter::Recreate(std::move(model), "t", name);
  auto& entry = writer->GetModel().GetDefaultEntry();
  for (int i = 0; i < 240; ++i) {
    for (auto& field : FLOATS) *entry.GetPtr<double>(field) = reader->GetView<float>(field)(i);
    for (auto& field : DOUBLES) *entry.GetPtr<double>(field) = reader->GetView<double>(field)(i);
    writer->Fill();
  }
}

void ntuples() {
  write("ntuple_zstd.root", 505, 0, true);
  write("ntuple_plain.root", 0, 0, false);
  write("ntuple_old_codec.root", 301, 0, true);
  write("ntuple_split_keys.root", 0, 400, true);
  write_expected("ntuple_zstd.root", "ntuple_expected.root");
}
