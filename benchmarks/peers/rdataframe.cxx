// The ADL queries in ROOT's RDataFrame, with typed columns so that nothing is interpreted.
// rdataframe THREADS QUERY FILE... prints the seconds and the bin counts of each of four runs.
#include <ROOT/RDataFrame.hxx>
#include <ROOT/RVec.hxx>
#include <chrono>
#include <cmath>
#include <cstdio>

using Floats = const ROOT::RVecF&;
using Ints = const ROOT::RVecI&;
using Columns = std::vector<std::string>;

struct P {
  float x, y, z, t;
  P operator+(P b) const { return {x + b.x, y + b.y, z + b.z, t + b.t}; }
  float mass() const { return std::sqrt(std::max(t * t - x * x - y * y - z * z, 0.f)); }
};

P p4(float pt, float eta, float phi, float m) {
  const float z = pt * std::sinh(eta);
  return {pt * std::cos(phi), pt * std::sin(phi), z, std::sqrt(pt * pt + z * z + m * m)};
}

Columns of(const std::string& collection, Columns fields, Columns before = {}) {
  for (const auto& field : fields) before.push_back(collection + "_" + field);
  return before;
}

bool has_z(Floats pt, Floats eta, Floats phi, Floats m, Ints charge) {
  for (size_t a = 0; a < pt.size(); ++a)
    for (size_t b = a + 1; b < pt.size(); ++b) {
      if (charge[a] == charge[b]) continue;
      const float mass = (p4(pt[a], eta[a], phi[a], m[a]) + p4(pt[b], eta[b], phi[b], m[b])).mass();
      if (mass > 60 && mass < 120) return true;
    }
  return false;
}

float trijet_pt(Floats pt, Floats eta, Floats phi, Floats m) {
  thread_local std::vector<P> jets;
  jets.clear();
  for (size_t k = 0; k < pt.size(); ++k) jets.push_back(p4(pt[k], eta[k], phi[k], m[k]));
  float nearest = INFINITY;
  P best{};
  for (size_t a = 0; a < jets.size(); ++a)
    for (size_t b = a + 1; b < jets.size(); ++b)
      for (size_t c = b + 1; c < jets.size(); ++c) {
        const P total = jets[a] + jets[b] + jets[c];
        if (const float gap = std::abs(total.mass() - 172.5f); gap < nearest) nearest = gap, best = total;
      }
  return std::sqrt(best.x * best.x + best.y * best.y);
}

bool is_near(float eta, float phi, Floats pts, Floats etas, Floats phis) {
  for (size_t k = 0; k < pts.size(); ++k) {
    const float turn = std::abs(phi - phis[k]), around = std::min(turn, 6.2831853f - turn), along = eta - etas[k];
    if (pts[k] > 10 && along * along + around * around < 0.16f) return true;
  }
  return false;
}

float isolated_sum(Floats pt, Floats eta, Floats phi, Floats mpt, Floats meta, Floats mphi, Floats ept, Floats eeta, Floats ephi) {
  float sum = 0;
  for (size_t k = 0; k < pt.size(); ++k)
    if (pt[k] > 30 && !is_near(eta[k], phi[k], mpt, meta, mphi) && !is_near(eta[k], phi[k], ept, eeta, ephi)) sum += pt[k];
  return sum;
}

// Negative if no two leptons make a pair.
float transverse_mass(float met, float met_phi, Floats ept, Floats eeta, Floats ephi, Floats em, Ints eq,
                      Floats mpt, Floats meta, Floats mphi, Floats mm, Ints mq) {
  struct Leptons { Floats pt, eta, phi, m; Ints charge; } both[] = {{ept, eeta, ephi, em, eq}, {mpt, meta, mphi, mm, mq}};
  const Leptons* paired = nullptr;
  size_t first = 0, second = 0;
  float nearest = INFINITY, pt = -1, phi = 0;
  for (const Leptons& l : both)
    for (size_t a = 0; a < l.pt.size(); ++a)
      for (size_t b = a + 1; b < l.pt.size(); ++b) {
        if (l.charge[a] == l.charge[b]) continue;
        const P total = p4(l.pt[a], l.eta[a], l.phi[a], l.m[a]) + p4(l.pt[b], l.eta[b], l.phi[b], l.m[b]);
        if (const float gap = std::abs(total.mass() - 91.2f); gap < nearest) nearest = gap, paired = &l, first = a, second = b;
      }
  for (const Leptons& l : both)
    for (size_t k = 0; k < l.pt.size(); ++k)
      if (l.pt[k] > pt && (&l != paired || (k != first && k != second))) pt = l.pt[k], phi = l.phi[k];
  return paired ? std::sqrt(2 * pt * met * (1 - std::cos(phi - met_phi))) : -1;
}

ROOT::RDF::RResultPtr<TH1D> booked(ROOT::RDataFrame& events, int query) {
  const ROOT::RDF::TH1DModel bins("", "", 100, 0, 200);
  const Columns direction = {"pt", "eta", "phi"}, vector = {"pt", "eta", "phi", "mass"};
  const Columns lepton = {"pt", "eta", "phi", "mass", "charge"};
  switch (query) {
    case 1: return events.Histo1D<float>(bins, "MET_pt");
    case 2: return events.Histo1D<ROOT::RVecF>(bins, "Jet_pt");
    case 3:
      return events.Define("x", [](Floats pt, Floats eta) { return pt[abs(eta) < 1.f]; }, {"Jet_pt", "Jet_eta"})
          .Histo1D<ROOT::RVecF>(bins, "x");
    case 4:
      return events.Filter([](Floats pt) { return std::count_if(pt.begin(), pt.end(), [](float x) { return x > 40; }) >= 2; }, {"Jet_pt"})
          .Histo1D<float>(bins, "MET_pt");
    case 5: return events.Filter(has_z, of("Muon", lepton)).Histo1D<float>(bins, "MET_pt");
    case 6:
      return events.Filter([](int jets) { return jets >= 3; }, {"nJet"}).Define("x", trijet_pt, of("Jet", vector)).Histo1D<float>(bins, "x");
    case 7:
      return events.Define("x", isolated_sum, of("Electron", direction, of("Muon", direction, of("Jet", direction))))
          .Histo1D<float>(bins, "x");
    default:
      return events.Filter([](int electrons, int muons) { return electrons + muons >= 3; }, {"nElectron", "nMuon"})
          .Define("x", transverse_mass, of("Muon", lepton, of("Electron", lepton, {"MET_pt", "MET_phi"})))
          .Filter([](float x) { return x >= 0; }, {"x"})
          .Histo1D<float>(bins, "x");
  }
}

int main(int count, char** arguments) {
  if (const int threads = std::stoi(arguments[1]); threads > 1) ROOT::EnableImplicitMT(threads);
  for (int run = 0; run < 4; ++run) {
    ROOT::RDataFrame events("Events", Columns(arguments + 3, arguments + count));
    auto histogram = booked(events, arguments[2][1] - '0');
    const auto start = std::chrono::steady_clock::now();
    const TH1D& filled = *histogram;
    std::printf("%f", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    for (int bin = 0; bin < 102; ++bin) std::printf(" %.0f", filled.GetBinContent(bin));
    std::printf("\n");
  }
}
