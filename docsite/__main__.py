from docsite.build import ROOT, build_site

print(f"The manual is at {(build_site(ROOT / 'build' / 'manual') / 'index.html').as_uri()}")
