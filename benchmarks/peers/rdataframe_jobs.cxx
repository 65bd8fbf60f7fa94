// Two of the whole jobs in ROOT's RDataFrame, with typed columns so that nothing is interpreted.
// rdataframe_jobs THREADS RUNS JOB FILE... prints the seconds, the CPU seconds and the bins' contents of each run.
#include <ROOT/RDataFrame.hxx>
#include <ROOT/RVec.hxx>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <ctime>

using Floats = const ROOT::RVecF&;
using Ints = const ROOT::RVecI&;
using Flags = const ROOT::RVec<bool>&;
using Columns = std::vector<std::string>;
using Contents = std::vector<double>;

Contents central_jets(ROOT::RDataFrame& events) {
  auto pt = events.Define("x", [](Floats pt, Floats eta) { return pt[abs(eta) < 1.f]; }, {"Jet_pt", "Jet_eta"})
                .Histo1D<ROOT::RVecF>({"", "", 100, 0, 200}, "x");
  return Contents(pt->GetArray(), pt->GetArray() + 102);
}

// What stands in for the corrections is as in benchmarks/jobs/rdataframe.py.
constexpr float JET_SCALE = 1.125f, ELECTRON_SCALE = 0.96875f, SHIFT_STEP = 1 / 128.f;
// Nominal, up and down for each of six sources, and then down and up for the electrons' and the pileup's weights.
constexpr int SHIFTS = 13, VARIATIONS = SHIFTS + 4, BINS = 25;

struct Leptons { int muons, electrons; float eta, phi; };
struct Jet { float pt, x, y, z, mass; bool is_tagged; };
// By quantity, region, variation and bin. Each has a sum of weights and a sum of their squares.
struct alignas(64) Spectra { double cells[2][2][VARIATIONS][BINS + 2][2]; };

Leptons leptons_of(Floats pt, Floats eta, Floats phi, Flags is_tight, Floats isolation, Floats ept, Floats eeta, Ints id) {
  Leptons found{};
  for (size_t k = 0; k < pt.size(); ++k)
    if (pt[k] > 25 && std::abs(eta[k]) < 2.4f && is_tight[k] && isolation[k] < 0.15f)
      ++found.muons, found.eta = eta[k], found.phi = phi[k];
  for (size_t k = 0; k < ept.size(); ++k) found.electrons += ept[k] > 25 && std::abs(eeta[k]) < 2.1f && id[k] >= 3;
  return found;
}

// Of the three jets with the largest pt together, and with a tag among them.
float top_mass(const std::vector<Jet>& jets) {
  float most = -1;
  const Jet* best[3] = {};
  for (auto a = jets.begin(); a != jets.end(); ++a)
    for (auto b = a + 1; b != jets.end(); ++b)
      for (auto c = b + 1; c != jets.end(); ++c) {
        const float x = a->x + b->x + c->x, y = a->y + b->y + c->y;
        if (x * x + y * y > most && (a->is_tagged || b->is_tagged || c->is_tagged))
          most = x * x + y * y, best[0] = &*a, best[1] = &*b, best[2] = &*c;
      }
  float z = 0, t = 0;
  for (const Jet* j : best) z += j->z, t += std::sqrt(j->pt * j->pt + j->z * j->z + j->mass * j->mass);
  return std::sqrt(std::max(t * t - z * z - most, 0.f));
}

void fill(double (*cells)[2], float value, float low, float high, double weight) {
  double* const cell = cells[value < low ? 0 : value >= high ? BINS + 1 : 1 + int((value - low) / (high - low) * BINS)];
  cell[0] += weight, cell[1] += weight * weight;
}

Contents top_pairs(ROOT::RDataFrame& events) {
  std::vector<Spectra> slots(events.GetNSlots());
  const auto analyse = [&](unsigned slot, const Leptons& lepton, float sign, int vertices, Floats pt, Floats eta,
                           Floats phi, Floats mass, Floats tag, Floats raw_factor, Ints id) {
    thread_local std::vector<Jet> clean, jets;
    clean.clear();
    for (size_t k = 0; k < pt.size(); ++k) {
      const float turn = std::abs(phi[k] - lepton.phi), around = std::min(turn, 6.2831853f - turn), along = eta[k] - lepton.eta;
      if (std::abs(eta[k]) >= 2.4f || id[k] < 4 || (lepton.muons && along * along + around * around <= 0.16f)) continue;
      const float own = pt[k] * (1 - raw_factor[k]) * JET_SCALE;
      clean.push_back({own, own * std::cos(phi[k]), own * std::sin(phi[k]), own * std::sinh(eta[k]), mass[k], tag[k] > 0.7f});
    }
    if (clean.size() < 4) return;
    const double pileup = std::exp(-0.01 * (vertices - 25)), weight = sign * (lepton.electrons ? ELECTRON_SCALE : 1) * pileup;
    for (int shift = 0; shift < SHIFTS; ++shift) {
      const float factor = 1 + (shift % 2 ? 1 : -1) * SHIFT_STEP * ((shift + 1) / 2);
      float ht = 0;
      int tags = 0;
      jets.clear();
      for (const Jet& j : clean)
        if (j.pt * factor > 25)
          jets.push_back({j.pt * factor, j.x * factor, j.y * factor, j.z * factor, j.mass, j.is_tagged}), ht += j.pt * factor, tags += j.is_tagged;
      if (jets.size() < 4 || !tags) continue;
      const float top = top_mass(jets);
      const auto fill_both = [&](int variation, double weight) {
        fill(slots[slot].cells[0][tags > 1][variation], top, 50, 550, weight);
        fill(slots[slot].cells[1][tags > 1][variation], ht, 0, 1000, weight);
      };
      fill_both(shift, weight);
      if (shift) continue;
      const double changes[] = {0.98, 1.02, std::pow(pileup, -0.1), std::pow(pileup, 0.1)};
      for (int k = 0; k < 4; ++k) fill_both(SHIFTS + k, weight * changes[k]);
    }
  };
  auto weighted = events.Define("sign", [](float weight) { return float((weight > 0) - (weight < 0)); }, {"genWeight"});
  auto sum_of_signs = weighted.Sum<float>("sign");
  weighted.Filter([](bool muon, bool electron) { return muon || electron; }, {"HLT_IsoMu24", "HLT_Ele32_WPTight_Gsf"})
      .Define("lepton", leptons_of, {"Muon_pt", "Muon_eta", "Muon_phi", "Muon_tightId", "Muon_pfRelIso04_all",
                                     "Electron_pt", "Electron_eta", "Electron_cutBased"})
      .Filter([](const Leptons& found) { return found.muons + found.electrons == 1; }, {"lepton"})
      .ForeachSlot(analyse, {"lepton", "sign", "PV_npvs", "Jet_pt", "Jet_eta", "Jet_phi", "Jet_mass", "Jet_btagCSVV2",
                             "Jet_rawFactor", "Jet_jetId"});
  Contents total(sizeof(Spectra::cells) / sizeof(double));
  for (const Spectra& each : slots)
    for (size_t k = 0; k < total.size(); ++k) total[k] += ((const double*)each.cells)[k];
  total.push_back(*sum_of_signs);
  return total;
}

int main(int count, char** arguments) {
  if (const int threads = std::stoi(arguments[1]); threads > 1) ROOT::EnableImplicitMT(threads);
  for (int run = 0; run < std::stoi(arguments[2]); ++run) {
    const auto start = std::chrono::steady_clock::now();
    const auto used = std::clock();
    ROOT::RDataFrame events("Events", Columns(arguments + 4, arguments + count));
    const Contents contents = arguments[3] == std::string("central_jets") ? central_jets(events) : top_pairs(events);
    std::printf("%f %f", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
                double(std::clock() - used) / CLOCKS_PER_SEC);
    for (const double each : contents) std::printf(" %.9g", each);
    std::printf("\n");
  }
}
