// Writes the tree_*.root files with ROOT itself: root -l -b -q trees.C
#include <ROOT/RVec.hxx>
#include <ROOT/TIOFeatures.hxx>
#include <TFile.h>
#include <TTree.h>

// Each file has the same 300 rows. Baskets are small, and of different sizes, so that they start at different rows.
void write(const char* name, int compression, bool offset_map, bool flush) {
  TFile file(name, "RECREATE", "", compression);
  TTree tree("t", "");
  if (offset_map) {
    ROOT::TIOFeatures features;
    features.Set(ROOT::Experimental::EIOFeatures::kGenerateOffsetMap);
    tree.SetIOFeatures(features);
  }
  int n;
  unsigned char byte;
  float x[3];
  double grid[3][2];
  short fixed[2][3];
  char word[20];
  std::vector<float> floats;
  std::vector<bool> flags;
  ROOT::RVec<double> rvec;
  std::vector<std::vector<int>> nested;
  std::vector<std::pair<int, float>> pairs;
  std::pair<int, float> a, b;
  struct { double d; float p[3]; short m[2][2]; } mixed;
  struct { float p[2], q[2]; } alike;
  struct { int k; float y[3]; } counted;
  tree.Branch("n", &n, "n/I", 900);
  tree.Branch("byte", &byte, "other_name/b");
  tree.Branch("x", x, "x[n]/F", 1000);
  tree.Branch("grid", grid, "grid[n][2]/D", 3000);
  tree.Branch("fixed", fixed, "fixed[2][3]/S", 1500);
  tree.Branch("word", word, "word/C", 1500);
  tree.Branch("floats", &floats, 2500);
  tree.Branch("flags", &flags, 2500);
  tree.Branch("rvec", &rvec, 4000);
  tree.Branch("nested", &nested, 4000);
  tree.Branch("pairs", &pairs, 2000, 99);
  tree.Branch("a", &a);
  tree.Branch("b", &b);
  tree.Branch("mixed", &mixed, "d/D:p[3]/F:m[2][2]/S", 4000);
  tree.Branch("alike", &alike, "p[2]/F:q[2]/F", 2000);
  tree.Branch("counted", &counted, "k/I:y[k]/F", 2000);
  for (int i = 0; i < 300; ++i) {
    n = counted.k = i % 4, byte = i % 256;
    for (int k = 0; k < n; ++k) x[k] = counted.y[k] = i, grid[k][0] = i, grid[k][1] = k;
    for (int k = 0; k < 6; ++k) fixed[k / 3][k % 3] = i + k;
    snprintf(word, sizeof word, "w%d", i);
    floats.assign(n, i), flags.assign(n, i % 2), rvec = ROOT::RVec<double>(n, i);
    nested.assign(n, {i, -i}), pairs.assign(n, {i, -i});
    a = {i, i}, b = {-i, -i};
    mixed = {1. * i, {1.f * i, 2, 3}, {{1, 2}, {3, short(i)}}}, alike = {{1.f * i, 2}, {3, -1.f * i}};
    tree.Fill();
  }
  // Without a flush, each branch's last basket stays inside the tree's record.
  if (flush) tree.Write();
  else file.WriteTObject(&tree);
}

void trees() {
  gInterpreter->GenerateDictionary("vector<vector<int> >;vector<pair<int,float> >", "vector;utility");
  write("tree_lzma.root", 209, false, true);
  write("tree_old_codec.root", 301, false, true);
  write("tree_offset_map.root", 101, true, true);
  write("tree_unflushed.root", 404, false, false);
  write("tree_offset_map_unflushed.root", 505, true, false);
}
