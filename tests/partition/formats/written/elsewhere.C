// Writes tree_elsewhere.root with ROOT itself, and a second file that is not kept: root -l -b -q elsewhere.C
void elsewhere() {
  auto other = new TFile("baskets.root", "RECREATE"), file = new TFile("tree_elsewhere.root", "RECREATE");
  auto tree = new TTree("t", "");
  int here, away;
  tree->Branch("here", &here);
  tree->Branch("away", &away)->SetFile(other);
  for (here = 0; here < 5; ++here) away = -here, tree->Fill();
  file->Write();
  file->Close();
}
